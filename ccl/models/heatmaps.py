"""From class maps to one heatmap: H = Σ_r ω_r M_(class at rank r), without forming the class maps."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ccl.config import Combination, EvalConfig
from ccl.models.gate import Gate
from ccl.models.guide import OWN, guide_features, redraw
from ccl.models.layer_cam import layer_cam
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
    parts: Tensor | None  # [N, 2, h, w]: the foreground's and the background's share of the class map

    def first(self, count: int) -> "Prediction":
        parts = None if self.parts is None else self.parts[:count]
        return Prediction(self.log_probabilities[:count], self.heatmaps[:count], parts)


@torch.no_grad()
def predict(
    network: CounterfactualCAM,
    images: Tensor,
    config: EvalConfig,
    labels: Tensor | None = None,
    output: Output | None = None,
) -> Prediction:
    """`output` is the network's for these images, if the caller has it already."""
    views = [(images, output or network(images))]
    if config.flip:
        views.append((mirrored := images.flip(3), network(mirrored)))
    each = torch.stack([network.log_probabilities(output) for _, output in views])
    log_probabilities = each.logsumexp(0) - math.log(len(views))
    directions = class_weights(log_probabilities, config.combination, labels) @ network.classifier.weight
    found = [_maps(network, *view, directions, config) for view in views]
    maps = (
        [(own + other.flip(-1)) / 2 for own, other in zip(*found, strict=True)] if config.flip else found[0]
    )
    return Prediction(log_probabilities, maps[0], maps[1] if len(maps) > 1 else None)


def _maps(
    network: CounterfactualCAM, images: Tensor, output: Output, directions: Tensor, config: EvalConfig
) -> list[Tensor]:
    """The heatmaps, and their two parts if the network has a foreground."""
    heatmaps = whole = _project(output.features, directions)
    parts = []
    if output.foreground_features is not None:
        foreground = _project(output.foreground_features, directions)
        heatmaps = foreground if config.map_source == "extractor" else whole
        parts = [torch.stack([foreground, whole - foreground], 1)]
    if config.map_source == "gate":
        assert isinstance(network.extractor, Gate)
        heatmaps = network.extractor.scores(output.features)
    elif config.map_source == "layer_cam":
        heatmaps = layer_cam(network, images, directions)
    if config.guide:
        own = config.guide == OWN
        heatmaps = redraw(
            heatmaps, output.features if own else guide_features(config.guide, images, network.precision)
        )
    return [heatmaps, *(F.interpolate(part, heatmaps.shape[1:], mode="bilinear") for part in parts)]


def _project(features: Tensor, directions: Tensor) -> Tensor:
    """[N, d, h, w] and one direction per image, [N, d], to float32 maps [N, h, w]."""
    return torch.einsum("nhwd,nd->nhw", features.permute(0, 2, 3, 1).float(), directions)
