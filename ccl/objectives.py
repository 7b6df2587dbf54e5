"""The training and adaptation losses, as the paper writes them.

O is the pooled original, F the foreground and B = O - F the background, for the global batch.
"""

import torch
import torch.nn.functional as functional
from torch import Tensor, nn

from ccl.config import AdaptConfig, KernelBackend, LossConfig
from ccl.models.network import Output
from ccl_kernels import decouple_loss, pair_cross_entropy, pair_entropy

Terms = dict[str, Tensor]


def pooled(output: Output) -> Tensor:
    """O and F as one tensor, [N, 2, d], so that one exchange gathers both; [N, 1, d] for the baseline."""
    return torch.stack(
        [output.original] if output.foreground is None else [output.original, output.foreground], 1
    )


def training_loss(
    vectors: Tensor, labels: Tensor, classifier: nn.Linear, config: LossConfig, bank: Tensor | None = None
) -> Terms:
    """L = CE(O) + CE(F) + mean_ij CE(F_i + B_j) + α · L_decouple, of `pooled` vectors. j also runs over `bank`."""
    logits = classifier(vectors)
    terms = {"original": functional.cross_entropy(logits[:, 0], labels)}
    if vectors.shape[1] == 1:
        return {"loss": terms["original"]} | terms
    (original, foreground), (z_o, z_f) = vectors.unbind(1), logits.unbind(1)
    terms["foreground"] = functional.cross_entropy(z_f, labels)
    # The classifier is linear, so W B = z_o - z_f, without the bias.
    z_b = z_o - z_f if bank is None else torch.cat([z_o - z_f, bank @ classifier.weight.T])
    terms["counterfactual"] = pair_cross_entropy(z_f, z_b, labels, backend=config.backend)
    loss = terms["original"] + terms["foreground"] + terms["counterfactual"]
    if config.alpha:
        background = original - foreground
        terms["decouple"] = decouple_loss(
            foreground, background, classifier.weight, labels, backend=config.backend
        )
        loss = loss + config.alpha * terms["decouple"]
    return {"loss": loss} | terms


def adaptation_loss(
    vectors: Tensor, predicted: Tensor, classifier: nn.Linear, config: AdaptConfig, backend: KernelBackend
) -> Tensor:
    """Eq. 8: β · KL(foreground ‖ original) + (1 - β) · (mean_ij entropy(F_i + B_j) + δ · L_decouple)."""
    (original, foreground), (z_o, z_f) = vectors.unbind(1), classifier(vectors).unbind(1)
    student, teacher = ((z / config.temperature).log_softmax(1) for z in (z_o, z_f.detach()))
    distillation = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
    entropy = pair_entropy(z_f, z_o - z_f, backend=backend)
    decouple = decouple_loss(foreground, original - foreground, classifier.weight, predicted, backend=backend)
    return config.beta * distillation + (1 - config.beta) * (entropy + config.delta * decouple)


def tent_loss(log_probabilities: Tensor) -> Tensor:
    """The prediction's entropy (Wang et al., 2021)."""
    return -(log_probabilities.exp() * log_probabilities).sum(1).mean()
