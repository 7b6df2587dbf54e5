"""The records that every album layout is read into."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from ccl.data.images import find_images
from ccl.data.samples import folded
from ccl.errors import UserError

Order = Literal["listed", "capture time", "file name"]


@dataclass
class Album:
    """`source` is a folder of photos or a .npy file of features. Photos are in time order once it is loaded."""

    name: str
    events: list[str]  # the first is its label
    source: Path
    photos: list[str]  # below `source`; a stored row with no name goes by its number
    order: Order = "file name"
    scores: dict[str, float] = field(default_factory=dict)  # of every photo, or of none
    split: str | None = None  # as the data lists it
    features: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))  # [T, d], once loaded

    @property
    def stored(self) -> bool:
        return not self.source.is_dir()

    def score_array(self) -> np.ndarray:
        """In the photos' order; NaN where there is none."""
        return np.array([self.scores.get(photo, np.nan) for photo in self.photos])


@dataclass
class Collection:
    root: Path
    layout: str
    albums: list[Album]
    backbone: str | None = None  # what made the features, where that is known

    @property
    def width(self) -> int:
        return self.albums[0].features.shape[1]


def photo_album(name: str, events: list[str], folder: Path) -> Album:
    """Its photos are in natural order, so that IMG_9 comes before IMG_10."""
    photos = sorted(find_images(folder), key=_natural)
    if not photos:
        raise UserError(f"{folder} is an empty album: add photos to it, or remove it")
    return Album(name, events, folder, photos)


def stored_album(name: str, events: list[str], file: Path) -> Album:
    return Album(name, events, file, list(map(str, range(len(map_features(file))))), "listed")


def map_features(file: Path) -> np.ndarray:
    """The matrix in a .npy file, mapped and not yet read."""
    try:
        matrix = np.lib.format.open_memmap(file, "r")
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    except Exception as error:  # NumPy's header parser raises many types
        raise UserError(f"{file} is cut off, or not a .npy file of numbers") from error
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiu":
        raise UserError(
            f"{file} must hold numbers of shape [photos, features], not {matrix.dtype} {list(matrix.shape)}"
        )
    if matrix.size == 0:
        raise UserError(f"{file} is an empty album: it has shape {list(matrix.shape)}")
    return matrix


class Names:
    """Finds a name among several as a list may spell it: in any case, with or without its suffix or folders."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = set(names)
        self.whole: dict[str, set[str]] = {}
        self.tails: dict[str, set[str]] = {}
        for name in self.exact:
            for spelling in {folded(name), re.sub(r"\.[a-z]\w{1,3}$", "", folded(name))}:
                self.whole.setdefault(spelling, set()).add(name)
                for tail in _tails(spelling):
                    self.tails.setdefault(tail, set()).add(name)

    def find(self, place: str, text: str, what: str) -> str:
        """`what` completes "there is no ..."."""
        if text in self.exact:
            return text
        spelling = folded(text.replace("\\", "/")).strip("/").removesuffix(".npy")
        longer = (self.whole[tail] for tail in _tails(spelling) if tail in self.whole)  # it has more folders
        found = sorted(self.whole.get(spelling) or self.tails.get(spelling) or next(longer, ()))
        if not found:
            raise UserError(f"{place}: there is no {what} named {text!r}")
        if len(found) > 1:
            raise UserError(f"{place}: {text!r} could be {found[0]!r} or {found[1]!r}: give it in full")
        return found[0]


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]


def _natural(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", folded(name)))]
