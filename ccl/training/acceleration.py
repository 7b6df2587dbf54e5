"""Making a training step fast: `torch.compile` fuses its kernels, and a CUDA graph launches them at once."""

import ctypes
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ccl.config import TrainConfig
from ccl.console import say
from ccl.world import World

WORTH_COMPILING = 500_000  # images in the run; below this, compiling takes about as long as it saves
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


@dataclass(frozen=True)
class Acceleration:
    compiled: bool = False
    graphed: bool = False

    def __str__(self) -> str:
        return " + ".join(["torch.compile"] * self.compiled + ["CUDA graph"] * self.graphed) or "eager"


def choose_acceleration(
    config: TrainConfig, images: int, precision: torch.dtype, world: World
) -> Acceleration:
    on_gpu = world.device.type == "cuda"
    compiled = (
        on_gpu and images >= WORTH_COMPILING if config.compile == "auto" else config.compile == "always"
    )
    # A graph returns its gradients in fixed buffers, which accumulation and ZeRO would hold past the next replay.
    simple = (
        world.size == 1 and config.accumulation == 1 and config.zero_stage == 0 and precision != torch.float16
    )
    return Acceleration(compiled, graphed=on_gpu and config.cuda_graph and simple)


def prepare_device(device: torch.device) -> None:
    """Every step has the same shapes, so cuDNN may search for the best algorithm and malloc may keep its pages."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":  # it would unmap each freed activation, and fault it in again
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


@dataclass
class Accelerated:
    """`function`, whose trainable tensors and buffers are `module`'s, sped up on its first call."""

    function: Callable[..., Any]
    module: nn.Module
    how: Acceleration
    parameters: list[nn.Parameter] = field(default_factory=list)
    ready: Callable[..., Any] | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self.ready:
            return self.ready(*inputs, *self.parameters)
        start = time.perf_counter()
        function = torch.compile(self.function, dynamic=False) if self.how.compiled else self.function
        self.ready = self._capture(function, inputs) if self.how.graphed else function
        outputs = self.ready(*inputs, *self.parameters)
        if self.how.compiled:
            say(f"Compiled in {time.perf_counter() - start:.0f} s; later runs reuse PyTorch's cache.")
        return outputs

    def _capture(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Any:
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        statistics = [buffer.clone() for buffer in self.module.buffers()]
        graphed = torch.cuda.make_graphed_callables(
            lambda *tensors: function(*tensors[: len(inputs)]),
            (*(tensor.clone() for tensor in inputs), *self.parameters),
        )
        for buffer, before in zip(self.module.buffers(), statistics, strict=True):
            buffer.copy_(before)  # the warm-up passes are not training
        return graphed
