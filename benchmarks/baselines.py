"""The losses in plain PyTorch: in float64 the tests' oracle, in float32 the baselines to beat."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pairs(foreground: Tensor, background: Tensor) -> Tensor:
    """Every foreground plus every background: [N, k] and [M, k] -> [N, M, k]."""
    return foreground[:, None] + background[None]


def cross_entropy(pair_logits: Tensor, labels: Tensor) -> Tensor:
    """Mean cross-entropy of [N, M, C] logits, where a pair has its foreground's label."""
    return F.cross_entropy(pair_logits.flatten(0, 1), labels[:, None].expand(pair_logits.shape[:2]).flatten())


def entropy(pair_logits: Tensor) -> Tensor:
    """Mean entropy of [N, M, C] logits."""
    log_p = pair_logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1).mean()


def product_cross_entropy(u: Tensor, v: Tensor, labels: Tensor) -> Tensor:
    """`cross_entropy(pairs(u, v), labels)` as a matrix product. It is -inf once the product underflows."""
    a, b = (x - x.detach().amax(1, keepdim=True) for x in (u, v))
    return (a.exp() @ b.exp().T).log().mean() - a.gather(1, labels[:, None]).mean() - b.mean(0)[labels].mean()


def product_entropy(u: Tensor, v: Tensor) -> Tensor:
    """`entropy(pairs(u, v))` as matrix products. It is NaN once they underflow."""
    a, b = (x - x.detach().amax(1, keepdim=True) for x in (u, v))
    exp_a, exp_b = a.exp(), b.exp()
    sums = exp_a @ exp_b.T
    return (sums.log() - ((exp_a * a) @ exp_b.T + exp_a @ (exp_b * b).T) / sums).mean()


def decouple_loss(foreground: Tensor, background: Tensor, prototypes: Tensor, labels: Tensor) -> Tensor:
    """The decoupled loss, term by term."""
    f, b, p = (F.normalize(x, dim=1) for x in (foreground, background, prototypes))
    is_label = labels[:, None] == torch.arange(len(p), device=labels.device)
    to_class = (f @ p.T - is_label.to(f.dtype)).abs().sum(1)
    return (to_class + (b @ f.T).abs().mean(1) + (b @ p.T).abs().sum(1)).mean()
