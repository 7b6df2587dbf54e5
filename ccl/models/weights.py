"""Where a new network's weights come from: the Hugging Face hub, an earlier run, or a local file."""

import logging
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ccl.config import ModelConfig
from ccl.errors import UserError
from ccl.models.backbones import build_backbone, is_added
from ccl.models.network import CounterfactualCAM
from ccl.models.saved import FORMAT, load_saved
from ccl.recipes import load_settings
from ccl.tensor_files import read_safetensors


def create_model(
    backbone: str, num_classes: int, pretrained: bool = False, counterfactual: bool = True, **settings: Any
) -> CounterfactualCAM:
    """A new network. `settings` are the other `model.*` settings, such as `non_local=False`."""
    settings |= {"backbone": backbone, "pretrained": pretrained, "counterfactual": counterfactual}
    config = load_settings({f"model.{key}": value for key, value in settings.items()}).model
    network = CounterfactualCAM(build_backbone(config), num_classes, counterfactual)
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
    found = _read(source, classes)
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
    return fetch(f"timm/{backbone}.tv_in1k")


def fetch(repository: str) -> Path:
    """A hub repository's weights. Once they are in the hub's cache, the network is not touched."""
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, "model.safetensors"), str):
        return Path(cached)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # its errors and its HTTP library's share no base class
        raise UserError(
            f"cannot download the weights {repository} ({type(error).__name__}): run `ccl fetch` on a machine "
            "with a network and share its HF_HOME, or give a file with --model.weights"
        ) from error


def _read(source: Path, classes: list[str]) -> dict[str, Tensor]:
    if not source.exists():
        raise UserError(f"--model.weights: {source} does not exist")
    if source.suffix in (".pt", ".pth", ".bin"):
        try:
            return {f"backbone.{k}": v for k, v in torch.load(source, "cpu", weights_only=True).items()}
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError) as error:
            raise UserError(f"--model.weights: {source} is not a plain state dict of tensors") from error
    if source.is_file():
        tensors, metadata = read_safetensors(source)
        if metadata.get("format") != FORMAT:
            return {f"backbone.{name}": tensor for name, tensor in tensors.items()}
    earlier = load_saved(source, "--model.weights")
    tensors = earlier.network.state_dict()
    return {k: v for k, v in tensors.items() if earlier.classes == classes or not k.startswith("classifier.")}
