"""A trained model with all that is needed to use it, and `model.safetensors`, which holds one."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch

from ccl.config import Config
from ccl.errors import UserError
from ccl.models.backbones import Normalisation, build_backbone
from ccl.models.network import CounterfactualCAM, autocast_type
from ccl.recipes import flatten, load_settings
from ccl.results import DEFAULT_THRESHOLD
from ccl.tensor_files import load_tensors, save_tensors

FORMAT = "ccl model"
FILE_NAME = "model.safetensors"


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
        self.network.precision = autocast_type(
            "fp32" if self.config.train.precision == "fp32" else "auto", device
        )
        return self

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


def load_saved(path: Path, flag: str = "--model") -> TrainedModel:
    """From a run folder or a model file."""
    if path.is_dir():
        if not (path / FILE_NAME).is_file():
            unfinished = ": its training has not finished" if (path / "checkpoints").is_dir() else ""
            raise UserError(f"{flag}: {path} holds no {FILE_NAME}{unfinished}")
        path = path / FILE_NAME
    tensors, header = load_tensors(path, FORMAT)
    config = load_settings(flatten(header["config"]))
    with torch.random.fork_rng(devices=[]):
        backbone = build_backbone(config.model)._replace(
            normalisation=Normalisation(**header["normalisation"])
        )
        network = CounterfactualCAM(backbone, len(header["classes"]), config.model.counterfactual)
    network.load_state_dict(tensors)
    return TrainedModel(
        network, config, header["classes"], Threshold(header["threshold"], header["threshold_source"])
    )
