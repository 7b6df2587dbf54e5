"""Making a training step fast: `torch.compile` fuses its kernels, and a CUDA graph launches them at once."""

import ctypes
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ccl.config import Config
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
    settings: Config, images: int, precision: torch.dtype, synced: bool, world: World
) -> Acceleration:
    config, on_gpu = settings.train, world.device.type == "cuda"
    gains = (
        on_gpu and images >= WORTH_COMPILING and not synced
    )  # SyncBatchNorm breaks the graph at each layer
    compiled = gains if config.compile == "auto" else config.compile == "always"
    # A graph returns its gradients in fixed buffers, which accumulation and ZeRO would hold past the next replay.
    simple = world.size == 1 and config.accumulation == 1 and config.zero_stage == 0
    never_waits = precision != torch.float16 and settings.loss.backend != "torch"
    return Acceleration(compiled, graphed=on_gpu and config.cuda_graph and simple and never_waits)


def prepare_device(device: torch.device) -> None:
    """Every step has the same shapes, so cuDNN may search for the best algorithm and malloc may keep its pages."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":  # it would unmap each freed activation, and fault it in again
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def accelerate(
    function: Callable[..., Any], example: tuple[Tensor, ...], module: nn.Module, how: Acceleration
) -> Callable[..., Any]:
    """`function`, whose trainable tensors and buffers are `module`'s, for inputs shaped like `example`.

    Call this before a loader starts: another thread's use of the GPU would spoil a graph's capture.
    """
    start = time.perf_counter()
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    statistics = [buffer.clone() for buffer in module.buffers()]
    if how.compiled:
        function = torch.compile(function, dynamic=False)
    if how.graphed:
        function = _graphed(function, example, parameters)
    elif how.compiled:
        outputs = [leaf.sum() for leaf in tree_leaves(function(*example)) if leaf.requires_grad]
        torch.autograd.grad(outputs, parameters, allow_unused=True)
    for buffer, before in zip(module.buffers(), statistics, strict=True):
        buffer.copy_(before)  # the trial passes are not training
    if how.compiled:
        say(f"Compiled in {time.perf_counter() - start:.0f} s; later runs reuse PyTorch's cache.")
    return function


def _graphed(
    function: Callable[..., Any], example: tuple[Tensor, ...], parameters: list[nn.Parameter]
) -> Callable[..., Any]:
    replay: Any = torch.cuda.make_graphed_callables(
        lambda *tensors: function(*tensors[: len(example)]), (*example, *parameters), allow_unused_input=True
    )
    return lambda *inputs: replay(*inputs, *parameters)
