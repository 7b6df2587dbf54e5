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
from ccl.models.timm_models import TimmFeatures, create_timm, hub_weights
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
    elif config.pretrained:
        source = fetch_backbone(config.backbone)
    else:
        return
    found = _read(source, config, classes)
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


def _read(source: Path, config: ModelConfig, classes: list[str]) -> dict[str, Tensor]:
    """By the network's names."""
    if not source.exists():
        raise UserError(f"--model.weights: {source} does not exist")
    if source.suffix in (".pt", ".pth", ".bin"):
        try:
            return _as_backbone(dict(torch.load(source, "cpu", weights_only=True).items()), config)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError) as error:
            raise UserError(f"--model.weights: {source} is not a plain state dict of tensors") from error
    if source.is_file():
        tensors, metadata = read_safetensors(source)
        if metadata.get("format") != FORMAT:
            return _as_backbone(tensors, config)
    earlier = load_saved(source, "--model.weights")
    if (
        isinstance(earlier.network.backbone, TimmFeatures)
        and earlier.config.model.image_size != config.image_size
    ):
        earlier.network.backbone.resize(config.image_size)
    tensors = earlier.network.state_dict()
    return {k: v for k, v in tensors.items() if earlier.classes == classes or not k.startswith("classifier.")}


def _as_backbone(tensors: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    if config.backbone in BACKBONES:
        return {f"backbone.{name}": tensor for name, tensor in tensors.items()}
    try:
        model = create_timm(config.backbone, config.image_size, tensors, num_classes=0)
    except RuntimeError:  # other names or shapes, which the caller reports
        return {}
    # timm leaves a layer at random where the file lacks it.
    return {
        f"backbone.model.{name}": tensor for name, tensor in model.state_dict().items() if name in tensors
    }
