"""From class maps to one heatmap: H = Σ_r ω_r M_(class at rank r), without forming the class maps."""

from typing import NamedTuple

import torch
from torch import Tensor

from ccl.config import Combination, EvalConfig
from ccl.models.network import CounterfactualCAM, Output

BOTTOM = 20  # how many of the last classes top-minus-bottom subtracts


def rank_weights(combination: Combination, classes: int, device: torch.device | None = None) -> Tensor:
    """ω, [C]: the weight of the class at each predicted rank, best first."""
    rank = torch.arange(classes, device=device)
    place = rank / (classes - 1)
    if combination == "negative_quadratic":
        return -(place**2)
    if combination == "linear":
        return 1 - 2 * place
    if combination == "quadratic":
        return (1 - 2 * place) * (1 - 2 * place).abs()
    top = (rank == 0).float()
    if combination == "plain":
        return top
    bottom = min(BOTTOM, classes // 2)
    ramp = (rank - (classes - max(bottom, 2))).clamp(min=0)
    return top - ramp / ramp.sum()


def class_weights(
    log_probabilities: Tensor, combination: Combination, labels: Tensor | None = None
) -> Tensor:
    """Each class's weight in each image's heatmap, [N, C]. Only plain CAM uses the true `labels`, if given."""
    if combination == "plain" and labels is not None:
        return torch.zeros_like(log_probabilities).scatter(1, labels[:, None], 1.0)
    order = log_probabilities.argsort(dim=1, descending=True)
    weights = rank_weights(combination, order.shape[1], order.device)
    return torch.zeros_like(log_probabilities).scatter(1, order, weights.expand_as(order))


class Prediction(NamedTuple):
    log_probabilities: Tensor  # [N, C]
    heatmaps: Tensor  # [N, h, w], not yet scaled
    parts: (
        Tensor | None
    )  # [N, 2, h, w]: the foreground's and the background's share of the backbone's heatmap

    def first(self, count: int) -> "Prediction":
        parts = None if self.parts is None else self.parts[:count]
        return Prediction(self.log_probabilities[:count], self.heatmaps[:count], parts)


def predict(
    network: CounterfactualCAM, output: Output, config: EvalConfig, labels: Tensor | None = None
) -> Prediction:
    log_probabilities = output.log_probabilities()
    directions = class_weights(log_probabilities, config.combination, labels) @ network.classifier.weight
    whole = _project(output.features, directions)
    if output.foreground_features is None:
        return Prediction(log_probabilities, whole, None)
    foreground = _project(output.foreground_features, directions)
    heatmaps = foreground if config.map_source == "extractor" else whole
    return Prediction(log_probabilities, heatmaps, torch.stack([foreground, whole - foreground], 1))


def _project(features: Tensor, directions: Tensor) -> Tensor:
    """[N, d, h, w] and one direction per image, [N, d], to float32 maps [N, h, w]."""
    return torch.einsum("nhwd,nd->nhw", features.permute(0, 2, 3, 1).float(), directions)
