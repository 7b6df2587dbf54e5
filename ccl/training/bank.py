"""A queue of earlier backgrounds, so that each foreground meets more than its own batch's."""

import torch
from torch import Tensor, nn


class Bank(nn.Module):
    """The last `size` backgrounds, detached. Places not yet filled hold zeros: an empty background.

    Its shapes never change and it never asks the host, so it runs inside a CUDA graph. Every rank adds the whole
    global batch, and so holds the same bank.
    """

    backgrounds: Tensor
    position: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("backgrounds", torch.zeros(size, width))
        self.register_buffer("position", torch.tensor(0))

    @torch.no_grad()
    def exchange(self, new: Tensor) -> Tensor:
        """The bank as it was, [size, d]. `new`, [N, d], then replaces its oldest."""
        size, earlier = len(self.backgrounds), self.backgrounds.clone()
        new = new[-size:]
        self.backgrounds.index_copy_(
            0, (self.position + torch.arange(len(new), device=new.device)) % size, new
        )
        self.position.copy_((self.position + len(new)) % size)
        return earlier
