"""Losses over every pairing of a foreground with a background.

The classifier is linear, so pair (i, j) has the logits u_i + v_j. With a = u - max u and b = v - max v, the
softmax's normaliser is the matrix product S = exp(a) exp(b)ᵀ. docs/kernels.md derives the rest.
"""

from torch import Tensor

from ccl_kernels.backend import Backend
from ccl_kernels.loss_op import LossAndGrad, check_labels, check_matrices, loss_op
from ccl_kernels.pairing_torch import pairing_torch


def pair_cross_entropy(
    foreground_logits: Tensor, background_logits: Tensor, labels: Tensor, *, backend: Backend = "auto"
) -> Tensor:
    """The counterfactual loss: mean_ij -log softmax(u_i + v_j)[y_i], in O((N + M)·C) memory.

    Args:
        foreground_logits: u = W F + bias, [N, C].
        background_logits: v = W B, [M, C], without the bias.
        labels: y, [N]. One outside 0..C-1 is a ValueError on the torch path and gives NaN on the Triton path.

    Returns:
        A float32 scalar, or float64 for float64 logits.
    """
    check_matrices(foreground_logits=foreground_logits, background_logits=background_logits)
    check_labels(labels, foreground_logits)
    return _pairing(foreground_logits, background_logits, labels, backend=backend)


def pair_entropy(
    foreground_logits: Tensor, background_logits: Tensor, *, backend: Backend = "auto"
) -> Tensor:
    """The adaptation loss: mean_ij -Σ_c p_c log p_c, with p = softmax(u_i + v_j), in O((N + M)·C) memory.

    Args:
        foreground_logits: u = W F + bias, [N, C].
        background_logits: v = W B, [M, C], without the bias.

    Returns:
        A float32 scalar in nats, or float64 for float64 logits.
    """
    check_matrices(foreground_logits=foreground_logits, background_logits=background_logits)
    return _pairing(foreground_logits, background_logits, None, backend=backend)


def _pairing_triton(u: Tensor, v: Tensor, labels: Tensor | None, with_grad: bool) -> LossAndGrad:
    from ccl_kernels.pairing_triton import pairing_triton  # Triton may not be installed

    return pairing_triton(u, v, labels, with_grad)


# One op serves both losses: without labels it is the entropy.
_pairing = loss_op("pairing", "Tensor u, Tensor v, Tensor? labels", pairing_torch, _pairing_triton)
