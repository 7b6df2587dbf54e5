"""A trained album model with all that is needed to use it, and `model.safetensors`, which holds one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ccl.albums.config import AlbumConfig, FeatureConfig, Head
from ccl.albums.network import AlbumNetwork, Output
from ccl.albums.records import Album, Collection
from ccl.errors import UserError
from ccl.models import saved as image_models
from ccl.models.saved import FILE_NAME
from ccl.recipes import flatten, load_settings, override
from ccl.tensor_files import load_tensors, read_safetensors, save_tensors

FORMAT = "ccl album model"
BATCH_PHOTOS = 4096  # in one batch of whole albums, padding included


@dataclass(frozen=True)
class AlbumModel:
    network: AlbumNetwork
    config: AlbumConfig
    events: list[str]
    backbone: str | None  # what made its features, where that is known
    head: Head = "predicted"
    supervised: bool = False  # whether human scores taught its attention

    @property
    def ranks_photos(self) -> bool:
        return self.config.model.attention != "mean"

    @property
    def has_heads(self) -> bool:
        """With one query, the two heads are the same."""
        return self.config.model.attention == "distas"

    def save(self, path: Path) -> None:
        header = {"config": self.config.model_dump(), "events": self.events, "backbone": self.backbone}
        save_tensors(
            path,
            FORMAT,
            self.network.state_dict(),
            header | {"head": self.head, "supervised": self.supervised},
        )

    def feature_settings(self, collection: Collection) -> FeatureConfig:
        """How to give the albums the features that this model knows. Others are refused."""
        first = collection.albums[0]
        if not first.stored and self.backbone is None:
            raise UserError(
                f"{first.source} holds photos, but the model learnt from stored features of an unknown backbone: "
                "give it a .npy file of the same kind, or train on photos"
            )
        if self.backbone and collection.backbone not in (None, self.backbone):
            raise UserError(
                f"{collection.root} holds features of {collection.backbone}, but the model knows {self.backbone}'s"
            )
        return self.config.features.model_copy(update={"backbone": self.backbone})

    @torch.no_grad()
    def predict(self, albums: Sequence[Album]) -> list[Output]:
        """Each whole album in one pass, in float32. An output holds one album with no padding, on the CPU."""
        network, outputs = self.network, {}
        if (found := albums[0].features.shape[1]) != len(network.mean):
            raise UserError(
                f"{albums[0].source} has {found} features for each photo, but the model takes {len(network.mean)}"
            )
        precision, network.precision = network.precision, torch.float32
        for batch in _batches([len(album.photos) for album in albums]):
            lengths = torch.tensor([len(albums[i].photos) for i in batch])
            x = pad_sequence([torch.from_numpy(albums[i].features) for i in batch], batch_first=True)
            mask = torch.arange(x.shape[1]) < lengths[:, None]
            logits, *by_photo = (
                part.cpu() for part in network(x.to(network.mean), mask.to(network.mean.device))
            )
            for row, i in enumerate(batch):
                outputs[i] = Output(logits[[row]], *(part[[row], : lengths[row]] for part in by_photo))
        network.precision = precision
        return [outputs[i] for i in range(len(albums))]


def load_album_model(path: str | Path, overrides: Mapping[str, Any] | None = None) -> AlbumModel:
    """From a run folder or a model file, on the CPU. `overrides` change its settings, such as `eval.head`."""
    path = Path(path)
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        unfinished = ": its training has not finished" if (path / "checkpoints").is_dir() else ""
        raise UserError(f"--model: {path} is no album model, and no folder that holds one{unfinished}")
    if read_safetensors(file)[1].get("format") == image_models.FORMAT:
        raise UserError(f"--model: {file} is a model of images: use it with `ccl locate` or `ccl evaluate`")
    tensors, header = load_tensors(file, FORMAT)
    config = override(load_settings(flatten(header["config"]), kind=AlbumConfig), overrides or {})
    with torch.device("meta"):
        network = AlbumNetwork(config.model, len(tensors["mean"]), len(header["events"]))
    network.load_state_dict(tensors, assign=True)
    model = AlbumModel(
        network, config, header["events"], header["backbone"], header["head"], header["supervised"]
    )
    return model if config.eval.head == "auto" else replace(model, head=config.eval.head)


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """Albums of like length, longest first."""
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    while order:
        count = max(1, BATCH_PHOTOS // lengths[order[0]])
        yield order[:count]
        order = order[count:]
