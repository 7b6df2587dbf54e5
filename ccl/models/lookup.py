"""What `--model` names: a run folder, a model file, or a pretrained timm classifier."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ccl.errors import UserError
from ccl.models.backbones import Backbone, Normalisation
from ccl.models.network import CounterfactualCAM
from ccl.models.saved import Threshold, TrainedModel, load_saved
from ccl.models.weights import fetch
from ccl.recipes import load_settings, override


def load_model(name: str | Path, overrides: Mapping[str, Any] | None = None) -> TrainedModel:
    """`overrides` change the settings that the model was saved with, such as `eval.threshold`."""
    model = load_saved(Path(name)) if Path(name).exists() else _from_timm(str(name))
    config, threshold = override(model.config, overrides or {}), model.threshold
    before, after = model.config.eval, config.eval
    if after.threshold is not None:
        threshold = Threshold(after.threshold, "setting")
    elif any(
        getattr(before, key) != getattr(after, key) for key in ("threshold", "combination", "map_source")
    ):
        threshold = Threshold()  # the stored one is for other heatmaps, or was unset just now
    return replace(model, config=config, threshold=threshold)


class _TimmFeatures(nn.Module):
    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier.forward_features(images)


def _from_timm(name: str) -> TrainedModel:
    """Plain CAM on the classifier's own head."""
    unknown = UserError(f"--model: {name} is no run folder, model file or timm name such as resnet50.tv_in1k")
    if "/" in name or ":" in name:
        raise unknown
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    try:
        card = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:  # a known architecture with an unknown tag
        raise unknown from error
    if card is None or not card.hf_hub_id:
        raise unknown
    repository = card.hf_hub_id
    classifier: Any = timm.create_model(
        name, pretrained=True, pretrained_cfg_overlay={"file": str(fetch(repository))}
    )
    size, head = card.input_size[-1], classifier.eval().get_classifier()
    if not _is_linear_on_the_mean(classifier, head, size):
        raise UserError(
            f"--model: CAM needs a head of average pooling and one linear layer, which {name} lacks: "
            "choose a ResNet, RegNet, DenseNet, EfficientNet or Inception"
        )
    backbone = Backbone(_TimmFeatures(classifier), head.in_features, Normalisation(card.mean, card.std))
    network = CounterfactualCAM(backbone, head.out_features, counterfactual=False)
    network.classifier = head
    config = load_settings(
        {"model.image_size": size, "model.counterfactual": False, "eval.combination": "plain"}
    )
    if (subset := infer_imagenet_subset(classifier)) is None:
        return TrainedModel(network, config, list(map(str, range(head.out_features))))
    info = ImageNetInfo(subset)
    titles = [info.label_name_to_description(wnid).partition(",")[0] for wnid in info.label_names()]
    return TrainedModel(network, config, info.label_names(), titles=titles)


@torch.no_grad()
def _is_linear_on_the_mean(classifier: Any, head: nn.Module, size: int) -> bool:
    features = classifier.forward_features(torch.linspace(-1, 1, 3 * size * size).view(1, 3, size, size))
    if not isinstance(head, nn.Linear) or features.dim() != 4 or features.shape[1] != head.in_features:
        return False
    return torch.allclose(head(features.mean((2, 3))), classifier.forward_head(features), atol=1e-3)
