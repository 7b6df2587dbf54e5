"""L_sim of DistAS: photos of two albums that look alike should matter to the same events."""

from typing import Any

import torch
from torch import Tensor

from ccl_kernels.backend import Backend
from ccl_kernels.loss_op import (
    LossAndGrad,
    check_matrices,
    empty_grad,
    inverse_norms,
    loss_op,
    unit_backward_,
)


def similarity_loss(
    x: Tensor,
    x_other: Tensor,
    beta: Tensor,
    beta_other: Tensor,
    delta: float,
    mask: Tensor | None = None,
    mask_other: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """mean_p ‖Mfeat_p - Mimp_p‖_F over P pairs of albums, whose photos are indexed i and j.

    Mfeat_ij is cos(x_i, x_j) where that exceeds `delta`, and 0 elsewhere. Mimp_ij is cos(β_i, β_j).

    Args:
        x, x_other: the photos' features, [P, T, d] and [P, U, d]. They are constants, and get no gradient.
        beta, beta_other: each photo's importance to each event, [P, T, E] and [P, U, E].
        mask, mask_other: booleans [P, T] and [P, U], false for padding, whose values do not count.

    Returns:
        A float32 scalar, or float64 for float64 importances. A zero vector has cosine 0, and a pair whose
        matrices are equal has gradient 0.
    """
    masks = _checked_mask("", x, beta, mask), _checked_mask("_other", x_other, beta_other, mask_other)
    if x.shape[0] != x_other.shape[0]:
        raise ValueError(f"x_other has {x_other.shape[0]} albums but x has {x.shape[0]}")
    rows = beta.flatten(0, 1), beta_other.flatten(0, 1)
    check_matrices(x=x[0], x_other=x_other[0])
    check_matrices(beta=rows[0], beta_other=rows[1])
    return _similarity(*rows, x.detach(), x_other.detach(), *masks, float(delta), backend=backend)


def _checked_mask(side: str, x: Tensor, beta: Tensor, mask: Tensor | None) -> Tensor:
    if x.dim() != 3 or beta.dim() != 3 or x.shape[:2] != beta.shape[:2] or x.numel() == 0:
        raise ValueError(
            f"x{side} and beta{side} must be [albums, photos, d] and [albums, photos, events], none of them 0, "
            f"not {list(x.shape)} and {list(beta.shape)}"
        )
    if mask is None:
        mask = x.new_ones(x.shape[:2], dtype=torch.bool)
    if mask.shape != x.shape[:2] or mask.dtype != torch.bool:
        raise ValueError(f"mask{side} must be booleans of shape {list(x.shape[:2])}")
    if not x.device == beta.device == mask.device:
        raise ValueError(f"x{side}, beta{side} and mask{side} must be on one device")
    return mask


def _similarity_torch(
    beta: Tensor, beta_other: Tensor, x: Tensor, x_other: Tensor,
    mask: Tensor, mask_other: Tensor, delta: float, with_grad: bool,
) -> LossAndGrad:  # fmt: skip
    pairs, sizes = len(x), [len(beta), len(beta_other)]
    grad = empty_grad(beta, beta_other, with_grad=with_grad)
    # The features are by far the largest inputs: their norms scale the cosines, to avoid a copy.
    x, x_other = x.to(grad.dtype), x_other.to(grad.dtype)
    alike = (x @ x_other.mT).mul_(inverse_norms(x)).mul_(inverse_norms(x_other).mT)
    alike.masked_fill_((alike <= delta) | ~(mask[:, :, None] & mask_other[:, None]), 0)

    padding = ~torch.cat([mask.flatten(), mask_other.flatten()])
    units = torch.cat([beta, beta_other]).to(grad.dtype).masked_fill_(padding[:, None], 0)
    inverse = inverse_norms(units)
    a, b = (part.unflatten(0, (pairs, -1)) for part in units.mul_(inverse).split(sizes))
    errors = alike.baddbmm_(a, b.mT, beta=-1)
    norms = torch.linalg.vector_norm(errors, dim=(1, 2), keepdim=True)
    if with_grad:
        errors.mul_((pairs * norms).reciprocal_().masked_fill_(norms == 0, 0))
        a_grad, b_grad = (part.unflatten(0, (pairs, -1)) for part in grad.split(sizes))
        torch.bmm(errors, b, out=a_grad)
        torch.bmm(errors.mT, a, out=b_grad)
        unit_backward_(grad, units, inverse)
    return norms.mean(), grad


def _similarity_triton(*inputs: Any) -> LossAndGrad:
    from ccl_kernels.similarity_triton import similarity_triton  # Triton may not be installed

    return similarity_triton(*inputs)


_similarity = loss_op(
    "similarity",
    "Tensor beta, Tensor beta_other, Tensor x, Tensor x_other, Tensor mask, Tensor mask_other, float delta",
    _similarity_torch,
    _similarity_triton,
    constants=5,
)
