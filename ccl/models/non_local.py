"""The non-local block (Wang et al., 2018), on fused attention."""

import torch.nn.functional as F
from torch import Tensor, nn

FLASH_WIDTH = 256  # the widest head that CUDA's flash attention takes


class NonLocal(nn.Module):
    """x + BN(W · softmax(q kᵀ) v), with no 1/sqrt(d). BN starts at weight 0, so the block starts as the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(channels, channels // 8, 1)
        self.key = nn.Conv2d(channels, channels // 8, 1)
        self.value = nn.Conv2d(channels, channels, 1)
        self.project = nn.Conv2d(channels, channels, 1)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        query, key, value = (
            conv(x).permute(0, 2, 3, 1).reshape(batch, 1, height * width, -1).contiguous()
            for conv in (self.query, self.key, self.value)
        )
        # Flash attention, the only fused kind on the CPU, needs equal widths. Zeros change no product.
        # The memory-efficient kind, for wider heads, needs multiples of 8.
        padded = channels if x.is_cpu or channels <= FLASH_WIDTH else -(-query.shape[-1] // 8) * 8
        if padded > query.shape[-1]:
            query, key = (F.pad(part, (0, padded - part.shape[-1])) for part in (query, key))
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        return x + self.norm(
            self.project(attended.reshape(batch, height, width, channels).permute(0, 3, 1, 2))
        )
