"""The losses in plain PyTorch: in float64 the tests' oracle, in float32 the baselines to beat."""

from collections.abc import Callable, Sequence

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


def value_and_grads(
    loss: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: float = 1
) -> list[Tensor]:
    """`loss(*inputs)`, then `upstream` times its gradient for each floating-point input."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    value = loss(*inputs)
    scaled = value if upstream == 1 else value * upstream
    return [value.detach(), *torch.autograd.grad(scaled, [x for x in inputs if x.requires_grad])]


def assert_matches(
    loss: Callable[..., Tensor],
    oracle: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    *,
    rtol: float = 2e-5,
    grad_rtol: float = 2e-5,
    atol: float = 0,
    upstream: float = 1,
) -> None:
    """Compare a loss and its gradients, by the norm of their errors, with `oracle` run in float64."""
    doubles = [x.double() if x.is_floating_point() else x.long() for x in inputs]
    results = zip(
        value_and_grads(loss, inputs, upstream), value_and_grads(oracle, doubles, upstream), strict=True
    )
    for index, (result, exact) in enumerate(results):
        error, norm = (result - exact).norm().item(), exact.norm().item()
        name, allowed = (f"gradient {index}", grad_rtol) if index else ("the loss", rtol)
        allowed += torch.finfo(result.dtype).eps / 2  # the result's own rounding
        assert error <= allowed * norm + atol, f"{name}, of norm {norm:.3g}, is off by {error:.3g}"
