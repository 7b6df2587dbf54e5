"""The decoupled loss, which draws foregrounds to their class and turns backgrounds away from everything."""

import torch
from torch import Tensor

from ccl_kernels.backend import Backend
from ccl_kernels.loss_op import (
    LossAndGrad,
    check_label_range,
    check_labels,
    check_matrices,
    empty_grad,
    inverse_norms,
    loss_op,
    unit_backward_,
)


def decouple_loss(
    foreground: Tensor, background: Tensor, prototypes: Tensor, labels: Tensor, *, backend: Backend = "auto"
) -> Tensor:
    """mean_i [ Σ_c |cos(F_i, p_c) - 1[c = y_i]| + mean_j |cos(B_i, F_j)| + Σ_c |cos(B_i, p_c)| ]

    Args:
        foreground: F, [N, d].
        background: B, [N, d].
        prototypes: p, the classifier's weight, [C, d].
        labels: y, [N]. One outside 0..C-1 is a ValueError on the torch path and gives NaN on the Triton path.

    Returns:
        A float32 scalar, or float64 for float64 inputs. A zero vector has cosine 0 and gradient 0.
    """
    check_matrices(foreground=foreground, background=background, prototypes=prototypes)
    if background.shape[0] != foreground.shape[0]:
        raise ValueError(
            f"background has {background.shape[0]} rows but foreground has {foreground.shape[0]}"
        )
    check_labels(labels, foreground)
    return _decouple(foreground, background, prototypes, labels, backend=backend)


def _decouple_torch(
    foreground: Tensor, background: Tensor, prototypes: Tensor, labels: Tensor, with_grad: bool
) -> LossAndGrad:
    n = len(foreground)
    check_label_range(labels, len(prototypes))
    grad = empty_grad(foreground, background, prototypes, with_grad=with_grad)
    units = torch.cat([foreground, background]).to(grad.dtype)
    inverse = inverse_norms(units)
    f, b = units.mul_(inverse).split(n)
    # The prototypes are usually the largest input: their norms scale the cosines, to avoid a copy.
    prototypes = prototypes.to(grad.dtype)
    prototype_inverse = inverse_norms(prototypes)

    cosines = (units @ prototypes.T).mul_(prototype_inverse.T)
    errors = cosines.scatter_add(1, labels[:, None], cosines.new_full((n, 1), -1))
    overlaps = b @ f.T
    signs, overlap_signs = errors.sign(), overlaps.sign()
    loss = (errors.abs_().sum() + overlaps.abs_().sum() / n) / n
    if not with_grad:
        return loss, grad

    unit_grad, prototype_grad = grad[: 2 * n], grad[2 * n :]
    weights = signs.mul_(prototype_inverse.T / n)
    torch.mm(weights, prototypes, out=unit_grad)
    unit_grad[:n].addmm_(overlap_signs.T, b, alpha=n**-2)
    unit_grad[n:].addmm_(overlap_signs, f, alpha=n**-2)
    unit_backward_(unit_grad, units, inverse)
    radial = cosines.mul_(weights).sum(0)[:, None] * prototype_inverse
    torch.mm(weights.T, units, out=prototype_grad).addcmul_(prototypes, radial, value=-1)
    return loss, grad


def _decouple_triton(
    foreground: Tensor, background: Tensor, prototypes: Tensor, labels: Tensor, with_grad: bool
) -> LossAndGrad:
    from ccl_kernels.decouple_triton import decouple_triton  # Triton may not be installed

    return decouple_triton(foreground, background, prototypes, labels, with_grad)


_decouple = loss_op(
    "decouple",
    "Tensor foreground, Tensor background, Tensor prototypes, Tensor labels",
    _decouple_torch,
    _decouple_triton,
)
