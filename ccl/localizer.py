"""Boxes on one's own photos: `ccl.load(...).locate(...)`."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from ccl.data.geometry import WHOLE
from ccl.data.images import BadImageError, find_images, open_upright, upright, view
from ccl.errors import UserError
from ccl.evaluation.scoring import FRAME, Rules, eight_bits, upsample
from ccl.models.heatmaps import predict
from ccl.models.lookup import load_model
from ccl.models.saved import TrainedModel
from ccl.world import cores_per_rank, local_device
from ccl_kernels import cam_boxes

Photo = str | os.PathLike | Image.Image


@dataclass(frozen=True)
class Location:
    """The object found in one photo, in the pixels of that photo as a viewer shows it."""

    file: str | None  # None for a PIL image
    label: str
    score: float  # the label's probability
    box: tuple[int, int, int, int]  # x0, y0, x1, y1, so that `photo.crop(box)` cuts the object out
    size: tuple[int, int]  # the photo's width and height
    class_index: int
    scores: np.ndarray = field(repr=False, compare=False)  # the heatmap at 224 x 224

    @property
    def heatmap(self) -> np.ndarray:
        """float32 [height, width], from 0 to 1."""
        return cv2.resize(self.scores, self.size, interpolation=cv2.INTER_LINEAR)


@dataclass(frozen=True)
class Unreadable:
    file: str
    reason: str


class UnreadableError(UserError):
    """Some photos could not be read. `locations` holds the results for all the others."""

    def __init__(self, unreadable: list[Unreadable], locations: list[Location]) -> None:
        more = f" (and {len(unreadable) - 1} more)" if len(unreadable) > 1 else ""
        super().__init__(f"{unreadable[0].file}: {unreadable[0].reason}{more}")
        self.unreadable, self.locations = unreadable, locations


class Localizer:
    def __init__(self, model: TrainedModel, device: torch.device) -> None:
        self.model, self.device = model.ready(device), device

    @property
    def classes(self) -> list[str]:
        return self.model.names

    def locate(self, photos: Photo | Iterable[Photo]) -> list[Location]:
        """A result for each file, PIL image, and image below a folder, in order. May raise `UnreadableError`."""
        found = list(self.stream(expand([photos] if isinstance(photos, Photo) else photos)))
        locations = [result for result in found if isinstance(result, Location)]
        if unreadable := [result for result in found if isinstance(result, Unreadable)]:
            raise UnreadableError(unreadable, locations)
        return locations

    def stream(self, photos: Iterable[Photo]) -> Iterator[Location | Unreadable]:
        """One result for each file or PIL image, a batch at a time. The next batch is decoded meanwhile."""
        remaining = iter(photos)
        read = functools.partial(_read, self.model.config.model.image_size)
        with ThreadPoolExecutor(min(cores_per_rank(), 16)) as pool:

            def start_batch() -> list[Future]:
                batch = itertools.islice(remaining, self.model.config.eval.batch_size)
                # A PIL image may still be reading from its file, which two threads must not do at once.
                return [
                    pool.submit(read, photo.copy() if isinstance(photo, Image.Image) else photo)
                    for photo in batch
                ]

            upcoming = start_batch()
            while upcoming:
                batch, upcoming = [future.result() for future in upcoming], start_batch()
                readable = [item for item in batch if isinstance(item, _Input)]
                located = iter(self._locate(readable) if readable else ())
                yield from (next(located) if isinstance(item, _Input) else item for item in batch)

    @torch.no_grad()
    def _locate(self, inputs: list["_Input"]) -> list[Location]:
        network, config = self.model.network, self.model.config.eval
        images = (
            torch.from_numpy(np.stack([item.pixels for item in inputs])).to(self.device).permute(0, 3, 1, 2)
        )
        prediction = predict(network, images, config)
        rules = Rules(self.model.threshold.value, backend=config.backend)
        maps = upsample(prediction.heatmaps, rules)
        boxes = cam_boxes(eight_bits(maps), (FRAME, FRAME), rules.threshold, backend=rules.backend).tolist()
        best, labels = prediction.log_probabilities.max(1)
        columns = inputs, labels.tolist(), best.exp().tolist(), boxes, maps.cpu().numpy()
        return [
            Location(
                item.file, self.classes[label], score, _in_photo(box, *item.size), item.size, label, scores
            )
            for item, label, score, box, scores in zip(*columns, strict=True)
        ]


def load(model: str | os.PathLike, device: str | torch.device | None = None, **settings: object) -> Localizer:
    """From a run folder, a model file or a timm name. `settings` are `eval.*` settings, such as `threshold=0.3`."""
    trained = load_model(os.fspath(model), {f"eval.{key}": value for key, value in settings.items()})
    return Localizer(trained, torch.device(device) if device else local_device())


def expand(photos: Iterable[Photo]) -> Iterator[Photo]:
    """Each folder gives way to the images below it."""
    for photo in photos:
        if not isinstance(photo, Image.Image) and Path(photo).is_dir():
            yield from (Path(photo, name) for name in find_images(Path(photo)))
        else:
            yield photo


@dataclass(frozen=True)
class _Input:
    file: str | None
    size: tuple[int, int]
    pixels: np.ndarray


def _read(size: int, photo: Photo) -> _Input | Unreadable:
    if isinstance(photo, Image.Image):
        file, image = None, upright(photo)
    else:
        file = os.fspath(photo)
        try:
            image = open_upright(Path(file))
        except BadImageError as error:
            return Unreadable(file, str(error))
    return _Input(file, image.size, np.asarray(view(image, WHOLE, size)))


def _in_photo(box: list[int], width: int, height: int) -> tuple[int, int, int, int]:
    """The smallest box of whole pixels round a box of the 224 frame. A flat heatmap gives the whole photo."""
    x0, y0, x1, y1 = box if any(box) else (0, 0, FRAME, FRAME)
    x1, y1 = (
        FRAME if end == FRAME - 1 else end for end in (x1, y1)
    )  # the protocol stops a pixel short there
    return (
        x0 * width // FRAME,
        y0 * height // FRAME,
        math.ceil(x1 * width / FRAME),
        math.ceil(y1 * height / FRAME),
    )
