"""Where a new network's weights come from: the Hugging Face hub, an earlier run, or a local file."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ccl.config import BACKBONES, ModelConfig
from ccl.errors import UserError
from ccl.models.backbones import is_added
from ccl.models.hub import fetch
from ccl.models.network import CounterfactualCAM, build_network
from ccl.models.saved import FORMAT, load_saved
from ccl.models.timm_models import create_timm, hub_weights
from ccl.recipes import load_settings
from ccl.tensor_files import read_safetensors


def create_model(
    backbone: str, num_classes: int, pretrained: bool = False, counterfactual: bool = True, **settings: Any
) -> CounterfactualCAM:
    """A new network. `settings` are the other `model.*` settings, such as `non_local=False`."""
    settings |= {"backbone": backbone, "pretrained": pretrained, "counterfactual": counterfactual}
    config = load_settings({f"model.{key}": value for key, value in settings.items()}).model
    network = build_network(config, num_classes)
    load_initial_weights(network, config, classes=[])
    return network


def load_initial_weights(network: CounterfactualCAM, config: ModelConfig, classes: list[str]) -> None:
    """An earlier run gives every layer that it has; its classifier only if the classes are the same."""
    if config.weights:
        source = Path(config.weights).expanduser()
        found = _read(source, "backbone." if config.backbone in BACKBONES else "backbone.model.", classes)
    elif not config.pretrained:
        return
    elif config.backbone in BACKBONES:
        found = _read(source := fetch_backbone(config.backbone), "backbone.", classes)
    else:
        source = fetch_backbone(config.backbone)
        pretrained = create_timm(config.backbone, config.image_size, config.stride, source, num_classes=0)
        found = pretrained.state_dict(prefix="backbone.model.")
    own = network.state_dict()
    fitting = {name: found[name] for name in own if name in found and found[name].shape == own[name].shape}
    for name in own:
        required = name.startswith("backbone.") and not is_added(name) and "num_batches" not in name
        if required and name not in fitting:
            raise UserError(
                f"--model.weights: {source} does not fit {config.backbone}: it has no such {name}"
            )
    network.load_state_dict(fitting, strict=False)


def fetch_backbone(backbone: str) -> Path:
    if backbone in BACKBONES:
        return fetch(f"timm/{backbone}.tv_in1k")
    return hub_weights(backbone, "--model.backbone")


def _read(source: Path, prefix: str, classes: list[str]) -> dict[str, Tensor]:
    """By the network's names. `prefix` goes before those of a bare state dict."""
    if not source.exists():
        raise UserError(f"--model.weights: {source} does not exist")
    if source.suffix in (".pt", ".pth", ".bin"):
        try:
            return {prefix + k: v for k, v in torch.load(source, "cpu", weights_only=True).items()}
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError) as error:
            raise UserError(f"--model.weights: {source} is not a plain state dict of tensors") from error
    if source.is_file():
        tensors, metadata = read_safetensors(source)
        if metadata.get("format") != FORMAT:
            return {prefix + name: tensor for name, tensor in tensors.items()}
    earlier = load_saved(source, "--model.weights")
    tensors = earlier.network.state_dict()
    return {k: v for k, v in tensors.items() if earlier.classes == classes or not k.startswith("classifier.")}
