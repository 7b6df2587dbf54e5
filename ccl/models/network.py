"""Counterfactual-CAM: a backbone, a foreground extractor, and one classifier that every branch shares."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ccl.config import ModelConfig
from ccl.models.backbones import Backbone, Normalisation, build_backbone
from ccl.models.gate import Gate
from ccl.models.winograd import Conv3x3


class Output(NamedTuple):
    """What the network gives for N images. A baseline has no foreground, and leaves those fields None."""

    logits: Tensor  # [N, C], of the original
    original: Tensor  # O = mean(X), [N, d]
    features: Tensor  # X, [N, d, h, w]
    foreground_logits: Tensor | None = None
    foreground: Tensor | None = None  # F = mean(extractor(X)); the background is B = O - F
    foreground_features: Tensor | None = None


class CounterfactualCAM(nn.Module):
    """Takes RGB images [N, 3, H, W], as uint8 or as floats in [0, 1], and normalises them itself.

    `precision` is the autocast type of the convolutions and attention. Pooling and the classifier stay in
    float32, since B is a difference of two pooled vectors.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, num_classes: int) -> None:
        super().__init__()
        self.precision = torch.float32
        self.backbone, self.stages = backbone.network, backbone.stages
        self.normalise_by(backbone.normalisation)
        self.classifier = nn.Linear(backbone.width, num_classes)
        self.extractor: nn.Module | None = None

    def normalise_by(self, normalisation: Normalisation) -> None:
        self.normalisation = normalisation
        for name, values in normalisation._asdict().items():
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Output:
        return self.head(self.features(images))

    def features(self, images: Tensor) -> Tensor:
        """X, [N, d, h, w]."""
        images = (as_floats(images) - self.mean) / self.std
        with self._autocast():
            return self.backbone(images)

    def head(self, features: Tensor) -> Output:
        with self._autocast():
            maps = [features] if self.extractor is None else [features, self.extractor(features)]
        branches = []
        for feature_map in maps:
            pooled = feature_map.mean((2, 3), dtype=self.classifier.weight.dtype)
            branches += [self.classifier(pooled), pooled, feature_map]
        return Output(*branches)

    def log_probabilities(self, output: Output) -> Tensor:
        """The prediction, [N, C]: the mean of the original's and the foreground's probabilities.

        Behind a gate it is the foreground's alone, as the original there adds nothing but background. As logarithms,
        so that the least likely classes, which weigh most in a heatmap, keep their order.
        """
        if output.foreground_logits is None:
            return output.logits.log_softmax(1)
        if isinstance(self.extractor, Gate):
            return output.foreground_logits.log_softmax(1)
        both = torch.stack([output.logits.log_softmax(1), output.foreground_logits.log_softmax(1)])
        return both.logsumexp(0) - math.log(2)

    def batch_norms(self) -> list[nn.modules.batchnorm._BatchNorm]:
        return [layer for layer in self.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]

    def _autocast(self) -> AbstractContextManager:
        if self.precision == torch.float32:
            return nullcontext()
        return torch.autocast(self.mean.device.type, self.precision, cache_enabled=False)


def build_network(config: ModelConfig, num_classes: int) -> CounterfactualCAM:
    """With random weights."""
    backbone = build_backbone(config)
    network, width, hidden = (
        CounterfactualCAM(backbone, num_classes),
        backbone.width,
        backbone.extractor_width,
    )
    if config.gated:
        network.extractor = Gate(width)
    elif config.counterfactual:
        network.extractor = nn.Sequential(
            Conv3x3(width, hidden), nn.ReLU(inplace=True), Conv3x3(hidden, width), nn.ReLU(inplace=True)
        )
    return network


def as_floats(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 255


def autocast_type(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
