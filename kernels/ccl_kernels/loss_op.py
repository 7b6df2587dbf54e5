"""What the loss ops share: checks of their inputs, and registration as PyTorch custom ops.

A loss is a scalar, so its gradient is known up to one factor as soon as its inputs are. Each op therefore
returns the gradient with the loss, while the intermediate matrices are at hand, and backward only scales it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ccl_kernels.backend import Backend, resolve_backend

# The loss, and its gradient for the rows of all input matrices, stacked: no rows without `with_grad`.
LossAndGrad = tuple[Tensor, Tensor]

# A vector shorter than this has no direction: its cosines and its gradient are 0.
MIN_NORM = 1e-12

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_matrices(**matrices: Tensor) -> None:
    """Require floating-point matrices that are not empty, of one width, on one device."""
    first_name, first = next(iter(matrices.items()))
    for name, matrix in matrices.items():
        if matrix.dim() != 2 or matrix.numel() == 0:
            raise ValueError(f"{name} must be a matrix that is not empty, not of shape {list(matrix.shape)}")
        if matrix.dtype not in _FLOATS:
            raise ValueError(f"{name} must be float16, bfloat16, float32 or float64, not {matrix.dtype}")
        if matrix.shape[1] != first.shape[1]:
            raise ValueError(f"{name} has {matrix.shape[1]} columns but {first_name} has {first.shape[1]}")
        if matrix.device != first.device:
            raise ValueError(f"{name} is on {matrix.device} but {first_name} is on {first.device}")


def check_labels(labels: Tensor, foreground: Tensor) -> None:
    """Require one integer per foreground. The values are not read, since that would wait for the GPU."""
    if labels.shape != foreground.shape[:1]:
        raise ValueError(f"labels must have shape [{foreground.shape[0]}], not {list(labels.shape)}")
    if labels.dtype not in _INTEGERS:
        raise ValueError(f"labels must be integers, not {labels.dtype}")
    if labels.device != foreground.device:
        raise ValueError(f"labels are on {labels.device} but the foregrounds are on {foreground.device}")


def check_label_range(labels: Tensor, classes: int) -> None:
    """For the torch paths, where indexing would wrap a negative label round without a word."""
    for label in map(int, labels.aminmax()):
        if not 0 <= label < classes:
            raise ValueError(f"labels must be between 0 and {classes - 1}, but one is {label}")


def result_dtype(*matrices: Tensor) -> torch.dtype:
    return torch.float64 if any(matrix.dtype == torch.float64 for matrix in matrices) else torch.float32


def empty_grad(*matrices: Tensor, with_grad: bool) -> Tensor:
    rows = sum(matrix.shape[0] for matrix in matrices) if with_grad else 0
    return matrices[0].new_empty((rows, matrices[0].shape[1]), dtype=result_dtype(*matrices))


def inverse_norms(vectors: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return norms.reciprocal().masked_fill_(norms < MIN_NORM, 0)


def unit_backward_(grad: Tensor, units: Tensor, inverse: Tensor) -> None:
    """Turn g, the gradient of each unit vector x̂ = x / |x|, into that of x: (g - (g · x̂) x̂) / |x|."""
    grad.addcmul_(units, torch.linalg.vecdot(grad, units)[:, None], value=-1).mul_(inverse)


def loss_op(
    name: str,
    schema: str,
    torch_path: Callable[..., LossAndGrad],
    triton_path: Callable[..., LossAndGrad],
    constants: int = 1,
) -> Callable[..., Tensor]:
    """Register `torch.ops.ccl.<name>`, and return it as `loss(*inputs, backend=...)`.

    `schema` lists the inputs: matrices, then `constants` others, such as labels, that get no gradient.
    Each path takes those, then `with_grad`.
    """
    qualified, count = f"ccl::{name}", schema.count(",") + 1 - constants
    torch.library.define(qualified, f"({schema}, bool with_grad, bool triton) -> (Tensor, Tensor)")
    torch.library.impl(qualified, "default", functools.partial(_run, torch_path, triton_path))
    torch.library.register_fake(qualified, functools.partial(_fake, count))
    torch.library.register_autograd(qualified, _backward, setup_context=functools.partial(_keep_grad, count))
    op = getattr(torch.ops.ccl, name).default

    def loss(*inputs: Any, backend: Backend) -> Tensor:
        matrices = inputs[:count]
        triton = resolve_backend(backend, matrices[0].device) == "triton"
        if triton and result_dtype(*matrices) == torch.float64:
            raise ValueError("the 'triton' backend computes in float32: use backend='torch' for float64")
        with_grad = torch.is_grad_enabled() and any(matrix.requires_grad for matrix in matrices)
        return op(*inputs, with_grad, triton)[0]

    return loss


def _run(
    torch_path: Callable[..., LossAndGrad], triton_path: Callable[..., LossAndGrad], *arguments: Any
) -> LossAndGrad:
    *inputs, triton = map(_plain, arguments)
    if triton:
        with torch.cuda.device_of(inputs[0]):  # Triton launches on the current device
            return triton_path(*inputs)
    with torch.autocast(inputs[0].device.type, enabled=False):
        return torch_path(*inputs)


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.long() if value.dtype in _INTEGERS else value).contiguous()


def _fake(count: int, *inputs: Any) -> LossAndGrad:
    grad = empty_grad(*inputs[:count], with_grad=inputs[-2])
    return grad.new_empty(()), grad


def _keep_grad(count: int, ctx: Any, inputs: tuple[Any, ...], output: LossAndGrad) -> None:
    ctx.rows, ctx.others = [matrix.shape[0] for matrix in inputs[:count]], (None,) * (len(inputs) - count)
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("the fused losses have no second derivative: create_graph=True is not supported")
    if upstream is None:
        return (None,) * len(ctx.rows) + ctx.others
    # Autograd casts to each input's dtype after this, so a loss scale still keeps float16 from underflowing.
    return *(ctx.saved_tensors[0] * upstream).split_with_sizes(ctx.rows), *ctx.others
