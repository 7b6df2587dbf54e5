"""What `--model` names: a run folder, a model file, or a pretrained timm classifier."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ccl.errors import UserError
from ccl.models.backbones import timm_backbone
from ccl.models.network import CounterfactualCAM
from ccl.models.saved import TrainedModel, load_saved, threshold_for
from ccl.models.timm_models import create_pretrained, find_card
from ccl.recipes import load_settings


def load_model(name: str | Path, overrides: Mapping[str, Any] | None = None) -> TrainedModel:
    """`overrides` change the settings that the model was saved with, such as `eval.threshold`."""
    if Path(name).exists():
        return load_saved(Path(name), overrides=overrides)
    return _from_timm(str(name), overrides or {})


def _from_timm(name: str, overrides: Mapping[str, Any]) -> TrainedModel:
    """Plain CAM on the classifier's own head."""
    if (card := find_card(name)) is None:
        raise UserError(f"--model: {name} is no run folder, model file or timm name such as resnet50.tv_in1k")
    from timm.data import ImageNetInfo, infer_imagenet_subset

    settings = {
        "model.backbone": name,
        "model.image_size": card.input_size[-1],
        "model.counterfactual": False,
    }
    config = load_settings(settings | {"eval.combination": "plain"} | dict(overrides))
    size = config.model.image_size
    classifier = create_pretrained(name, "--model", size)
    head = classifier.eval().get_classifier()
    if not _is_linear_on_the_mean(classifier, head, size):
        raise UserError(
            f"--model: CAM needs a head of average pooling and one linear layer, which {name} lacks: "
            "choose a ResNet, RegNet, DenseNet, EfficientNet or Inception"
        )
    network = CounterfactualCAM(timm_backbone(classifier, size), head.out_features)
    network.classifier = head
    classes, titles = list(map(str, range(head.out_features))), None
    if subset := infer_imagenet_subset(classifier):
        info = ImageNetInfo(subset)
        classes = info.label_names()
        titles = [info.label_name_to_description(wnid).partition(",")[0] for wnid in classes]
    return TrainedModel(network, config, classes, threshold_for(config), titles)


@torch.no_grad()
def _is_linear_on_the_mean(classifier: Any, head: nn.Module, size: int) -> bool:
    features = classifier.forward_features(torch.linspace(-1, 1, 3 * size * size).view(1, 3, size, size))
    if not isinstance(head, nn.Linear) or features.dim() != 4 or features.shape[1] != head.in_features:
        return False
    return torch.allclose(head(features.mean((2, 3))), classifier.forward_head(features), atol=1e-3)
