"""Large 3 x 3 convolutions on the CPU by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016).

A 4 x 4 tile of outputs takes 36 products for each pair of channels, in place of 144. cuDNN does this by itself;
PyTorch's CPU convolution does not, and the foreground extractor alone is up to half of a step's arithmetic.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_CHANNELS, MIN_MULTIPLY_ADDS = 256, 10**10  # below these, the transforms cost what the products save
POINTS = (0, 1, -1, 0.5, -2)  # and infinity; these round less than 0, ±1, ±2


class Conv3x3(nn.Conv2d):
    """A convolution that keeps the map's size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        eager = x.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
        if (
            eager
            and self.in_channels >= MIN_CHANNELS
            and 9 * x.numel() * self.out_channels >= MIN_MULTIPLY_ADDS
        ):
            return winograd(x, self.weight, self.bias)
        return super().forward(x)


def winograd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)`, channels-last."""
    (batch, channels, height, width), outputs = x.shape, len(weight)
    rows, columns = -(-height // 4), -(-width // 4)
    of_input, of_filter, of_output = (x.new_tensor(matrix) for matrix in _transforms())
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 4 * columns + 1 - width, 1, 4 * rows + 1 - height))
    places = torch.arange(padded.shape[:3].numel()).view(padded.shape[:3]).unfold(1, 6, 4).unfold(2, 6, 4)
    tiles = padded.reshape(-1, channels).index_select(0, places.permute(3, 4, 0, 1, 2).flatten())
    data = (of_input @ tiles.view(36, -1)).view(36, 1, -1, 1, channels).permute(0, 1, 4, 2, 3)
    filters = (of_filter @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, outputs, channels, 1, 1)
    # As 1 x 1 convolutions the products go to oneDNN, which on AMD's processors is twice as fast as `bmm`.
    products = [
        F.conv2d(part, kernel).permute(0, 2, 3, 1) for part, kernel in zip(data, filters, strict=True)
    ]
    result = (of_output @ torch.stack(products).reshape(36, -1)).view(4, 4, batch, rows, columns, outputs)
    result = result.permute(2, 3, 0, 4, 1, 5).reshape(batch, 4 * rows, 4 * columns, outputs)[
        :, :height, :width
    ]
    return result.permute(0, 3, 1, 2) + (0 if bias is None else bias[:, None, None])


@functools.cache
def _transforms() -> list[np.ndarray]:
    """Toom-Cook's, in two dimensions: of the input [36, 36], the filter [36, 9] and the output [16, 36]."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])

    return [np.kron(matrix, matrix) for matrix in (np.linalg.inv(powers(6)).T, powers(3), powers(4).T)]
