"""A trained model with all that is needed to use it, and `model.safetensors`, which holds one."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from ccl.config import DEFAULT_THRESHOLD, HEATMAP, Config
from ccl.console import say
from ccl.errors import UserError
from ccl.models.backbones import Normalisation
from ccl.models.guide import OWN, load_guide
from ccl.models.network import CounterfactualCAM, autocast_type, build_network
from ccl.models.timm_models import TimmFeatures
from ccl.recipes import flatten, load_settings, override
from ccl.tensor_files import load_tensors, save_tensors

FORMAT = "ccl model"
FILE_NAME = "model.safetensors"
GUIDED_THRESHOLD, GATE_THRESHOLD = 0.5, 0.55  # their maps have two levels, object and background, and no peak


class Threshold(NamedTuple):
    value: float = DEFAULT_THRESHOLD
    source: str = "default"  # or "setting", or "validation"


@dataclass(frozen=True)
class TrainedModel:
    network: CounterfactualCAM
    config: Config
    classes: list[str]
    threshold: Threshold = Threshold()
    titles: list[str] | None = None  # readable names, where `classes` are WordNet ids

    @property
    def names(self) -> list[str]:
        return self.titles or self.classes

    def ready(self, device: torch.device) -> Self:
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self.evaluating(device)

    def evaluating(self, device: torch.device) -> Self:
        """Inference uses autocast on a GPU, unless `train.precision` is fp32, and float32 on the CPU."""
        self.network.eval()
        self.prepare_heatmaps(device)
        self.network.precision = autocast_type(
            "fp32" if self.config.train.precision == "fp32" else "auto", device
        )
        return self

    def prepare_heatmaps(self, device: torch.device) -> None:
        """Ahead of their use, so that a wrong setting or a missing network stops the work before it starts."""
        if self.config.eval.map_source == "layer_cam" and not self.network.stages:
            raise UserError("--eval.map_source layer_cam needs a convolutional backbone")
        if self.config.eval.guide not in (None, OWN):
            load_guide(self.config.eval.guide, device)

    def save(self, path: Path) -> None:
        header = {
            "config": self.config.model_dump(
                exclude={"model": {"weights"}}
            ),  # a path on the trainer's machine
            "classes": self.classes,
            "normalisation": self.network.normalisation._asdict(),
            "threshold": self.threshold.value,
            "threshold_source": self.threshold.source,
        }
        save_tensors(path, FORMAT, self.network.state_dict(), header)


def threshold_for(config: Config) -> Threshold:
    """Before any validation."""
    if config.eval.threshold is not None:
        return Threshold(config.eval.threshold, "setting")
    if config.eval.guide:
        return Threshold(GUIDED_THRESHOLD)
    return Threshold(GATE_THRESHOLD if config.eval.map_source == "gate" else DEFAULT_THRESHOLD)


def load_saved(path: Path, flag: str = "--model", overrides: Mapping[str, Any] | None = None) -> TrainedModel:
    """From a run folder or a model file. `overrides` change its settings, such as `eval.threshold`."""
    if path.is_dir():
        if not (path / FILE_NAME).is_file():
            unfinished = ": its training has not finished" if (path / "checkpoints").is_dir() else ""
            raise UserError(f"{flag}: {path} holds no {FILE_NAME}{unfinished}")
        path = path / FILE_NAME
    tensors, header = load_tensors(path, FORMAT)
    saved = load_settings(flatten(header["config"]))
    config = override(saved, overrides or {})
    with torch.random.fork_rng(devices=[]):
        as_trained = config.model.model_copy(update={"image_size": saved.model.image_size})
        network = build_network(as_trained, len(header["classes"]))
    network.normalise_by(Normalisation(**header["normalisation"]))
    network.load_state_dict(tensors)
    if config.model != as_trained and isinstance(network.backbone, TimmFeatures):
        network.backbone.resize(config.model.image_size)
    threshold = Threshold(header["threshold"], header["threshold_source"])
    if "eval.threshold" in (overrides or {}):
        threshold = threshold_for(config)
    elif _heatmap_settings(config) != _heatmap_settings(saved):  # the stored one is for other heatmaps
        config = override(config, {"eval.threshold": None})
        say(f"Other heatmaps than the model's own, so its threshold of {threshold.value:g} is not used.")
        threshold = threshold_for(config)
    return TrainedModel(network, config, header["classes"], threshold)


def _heatmap_settings(config: Config) -> list[Any]:
    settings = flatten(config.model_dump())
    unused = "eval.combination" if config.eval.map_source == "gate" else None
    return [settings[key] for key in HEATMAP if key != unused]
