"""The pairing losses as PyTorch matrix products, with their gradients written out."""

from typing import NamedTuple

import torch
from torch import Tensor

from ccl_kernels.loss_op import LossAndGrad, check_label_range, empty_grad

# Terms of S below float32's 2^-126 are lost. Above this bound even 2^22 of them are less than S's rounding
# error; below it the pair is "sharp" and is computed directly from its logits.
SHARP = 2.0**-80
# An intermediate matrix may always hold this many values, which keeps the products large enough to be fast.
WORKSPACE = 2**20


class _Side(NamedTuple):
    """The foregrounds, or some of the backgrounds. Every field has one row for each."""

    logits: Tensor
    peak: Tensor
    shifted: Tensor  # a = logits - peak
    exp: Tensor  # exp(a)
    grad: Tensor


def pairing_torch(u: Tensor, v: Tensor, labels: Tensor | None, with_grad: bool) -> LossAndGrad:
    """Mean cross-entropy over all pairs, or mean entropy if there are no labels."""
    (n, classes), m = u.shape, len(v)
    entropy = labels is None
    if labels is not None:
        check_label_range(labels, classes)
    grad = empty_grad(u, v, with_grad=with_grad).zero_()
    budget = max(WORKSPACE, n * classes)
    step = budget // max(n, classes)

    foreground = _side(u, grad[:n])
    total = u.new_zeros((), dtype=torch.float64)
    for start in range(0, m, step):
        background = _side(v[start : start + step], grad[n + start : n + start + step])
        sums = foreground.exp @ background.exp.T
        if sums.min() < SHARP:
            sharp = sums < SHARP
            for pairs in sharp.nonzero().split(max(1, WORKSPACE // classes)):
                total += _sharp_pairs(foreground, background, pairs, entropy, with_grad)
            weights = sums.reciprocal().masked_fill_(sharp, 0)
            sums.masked_fill_(sharp, 1)
        else:
            weights = sums.reciprocal()
        total += sums.log_().sum(dtype=torch.float64)
        if labels is None:
            total -= _mean_logits(foreground, background, weights, with_grad)
        else:
            total -= _label_logits(foreground, background, weights, labels, with_grad)
    return (total / (n * m)).to(grad.dtype), grad.div_(n * m)


def _side(logits: Tensor, grad: Tensor) -> _Side:
    logits = logits.to(grad.dtype)
    peak = logits.amax(1, keepdim=True)
    # A logit of -inf has no probability either way; made finite, it keeps a · exp(a) at 0.
    shifted = (logits - peak).clamp_(min=torch.finfo(grad.dtype).min)
    return _Side(logits, peak, shifted, shifted.exp(), grad)


def _label_logits(u: _Side, v: _Side, weights: Tensor, labels: Tensor, with_grad: bool) -> Tensor:
    """Σ_ij (a_i + b_j)[y_i]. Adds the cross-entropy's gradient, softmax less one-hot, to both sides."""
    n, m = weights.shape
    if with_grad:
        at_label = (torch.arange(n, device=labels.device), labels)
        u.grad.addcmul_(u.exp, weights @ v.exp).index_put_(at_label, weights.new_tensor(-m), accumulate=True)
        v.grad.addcmul_(v.exp, weights.T @ u.exp).sub_(labels.bincount(minlength=v.grad.shape[1]))
    # In float64, since large logits cancel here against the sharp pairs' normalisers.
    own = (u.logits.gather(1, labels[:, None]).double() - u.peak).sum()
    others = v.logits.sum(0, dtype=torch.float64)[labels].sum() - n * v.peak.sum(dtype=torch.float64)
    return m * own + others


def _mean_logits(u: _Side, v: _Side, weights: Tensor, with_grad: bool) -> Tensor:
    """Σ_ij μ_ij, the mean of a_i + b_j under the softmax p. Adds the entropy's gradient p (μ - a - b)."""
    u_moment, v_moment = u.exp * u.shifted, v.exp * v.shifted
    means = (u_moment @ v.exp.T).addmm_(u.exp, v_moment.T).mul_(weights)
    if with_grad:
        scaled = means * weights
        for own, other, own_moment, moment, w, w_means in (
            (u, v, u_moment, v_moment, weights, scaled),
            (v, u, v_moment, u_moment, weights.T, scaled.T),
        ):
            own.grad.addcmul_(own.exp, (w_means @ other.exp).addmm_(w, moment, alpha=-1))
            own.grad.addcmul_(own_moment, w @ other.exp, value=-1)
    return means.sum(dtype=torch.float64)


def _sharp_pairs(u: _Side, v: _Side, pairs: Tensor, entropy: bool, with_grad: bool) -> Tensor:
    """The summed entropy, or log S, of the pairs (i, j), in float64. Adds its gradient to both sides."""
    i, j = pairs.T
    logits = u.logits[i].double() + v.logits[j]
    normaliser = logits.logsumexp(1, keepdim=True)
    grad = logits.sub_(normaliser).exp_()
    if entropy:
        terms = torch.special.entr(grad)
        values = terms.sum(1, keepdim=True)
        grad = terms.addcmul_(grad, values, value=-1)
    else:
        values = normaliser - u.peak[i] - v.peak[j]
    if with_grad:
        grad = grad.to(u.grad.dtype)
        u.grad.index_add_(0, i, grad)
        v.grad.index_add_(0, j, grad)
    return values.sum()
