"""The records that every layout is read into."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ccl.errors import UserError
from ccl.files import read_text

Box = tuple[float, float, float, float]  # x0, y0, x1, y1

SPLIT_NAMES = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip


class Sample(NamedTuple):
    """One image. Paths are relative to the data set's root."""

    name: str  # unique within its split; score maps are saved under it
    file: str
    label: int
    boxes: tuple[Box, ...] = ()
    frame: tuple[float, float] | None = None  # the width and height that `boxes` refer to
    masks: tuple[str, ...] = ()
    ignore: str | None = None  # a mask of the pixels that PxAP leaves out
    offset: int = 0
    length: int = -1  # to the end of the file
    jpeg_digest: str | None = None  # set for an ordinary JPEG, which any decoder reads alike

    @property
    def origin(self) -> str:
        """What to call the image in a message."""
        return self.file if self.length < 0 else f"{self.file}: {self.name}"


class Problem(NamedTuple):
    file: str
    reason: str
    split: str | None = None
    spoils: bool = False  # the split's results would be wrong, or lack an image


@dataclass
class Listing:
    """What a layout's reader found, before any image is opened, and which paths it looked at."""

    root: Path
    classes: list[str] = field(default_factory=list)
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    clip_boxes: bool = True
    watched: set[str] = field(default_factory=set)

    def add(self, split: str, sample: Sample) -> None:
        self.splits.setdefault(split, []).append(sample)

    def reject(self, split: str | None, file: str, reason: str) -> None:
        self.problems.append(Problem(file, reason, split, spoils=True))

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self.root)

    def text(self, path: Path) -> str:
        self.watched.add(self.relative(path))
        return read_text(path)

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """A folder's visible entries, sorted by name."""
        self.watched.add(self.relative(folder))
        return visible_entries(folder)


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(visible, key=lambda entry: entry.name)
