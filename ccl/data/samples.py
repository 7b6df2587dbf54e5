"""The records that every layout is read into."""

import os
import re
import unicodedata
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
SYSTEM_FOLDERS = ("__MACOSX", "lost+found", "@eaDir")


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
    spoils: bool = False  # the split would lack an image or be scored wrongly; with no split, every one


@dataclass
class Listing:
    """What a layout's reader found, before any image is opened, and which paths it looked at."""

    root: Path
    classes: list[str] = field(default_factory=list)
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    clip_boxes: bool = True
    published: bool = False  # the field scores against these annotations, odd ones included
    watched: dict[str, tuple[int, ...]] = field(default_factory=dict)  # each path's state before it was read
    sidecars: dict[str, list[str]] = field(default_factory=dict)  # each split's files about a single image

    def add(self, split: str, sample: Sample) -> None:
        self.splits.setdefault(split, []).append(sample)

    def note(self, file: str, reason: str, split: str | None = None) -> None:
        """A problem that stops nothing."""
        self.problems.append(Problem(file, reason, split))

    def reject(self, split: str | None, file: str, reason: str) -> None:
        """An image that cannot be used."""
        self.problems.append(Problem(file, reason, split, spoils=True))

    def reject_truth(self, split: str, file: str, reason: str) -> None:
        """A box or mask that cannot be used, which does training no harm."""
        self.problems.append(Problem(file, reason, split, spoils=split != "train"))

    def renumber(self, labels: list[int]) -> None:
        """Give `labels[i]` the label i, and reject the images of any other."""
        positions = {label: position for position, label in enumerate(labels)}
        for split, samples in self.splits.items():
            for sample in samples:
                if sample.label not in positions:
                    self.reject(split, sample.origin, f"unknown label {sample.label}")
            known = (sample for sample in samples if sample.label in positions)
            self.splits[split] = [sample._replace(label=positions[sample.label]) for sample in known]

    def taught_labels(self) -> list[int]:
        """The labels of the training images, or of all images where there are none."""
        splits = [self.splits["train"]] if self.splits.get("train") else list(self.splits.values())
        return sorted({sample.label for samples in splits for sample in samples})

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self.root)

    def watch(self, name: str) -> None:
        if name not in self.watched:
            self.watched[name] = file_state(self.root, name)

    def text(self, path: Path) -> str:
        self.watch(self.relative(path))
        return read_text(path)

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """A folder's visible entries, sorted by name."""
        self.watch(self.relative(folder))
        return visible_entries(folder)


def file_state(root: Path, name: str) -> tuple[int, ...]:
    """Differs once the file, or the folder's list of entries, has changed."""
    try:  # `..` goes by the path's spelling, since the root may be a link
        status = os.stat(os.path.normpath(f"{root}/{name}"))  # noqa: PTH116 - far faster than pathlib
    except (OSError, ValueError):
        return -1, -1, -1
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if not e.name.startswith(".") and e.name not in SYSTEM_FOLDERS]
        for entry in visible:
            entry.is_dir()  # fails on a link to itself; the answer is kept for the callers
    except OSError as error:
        raise UserError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]


def folded(name: str) -> str:
    """A name for matching, whatever its case. macOS stores accents decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", name).lower()


def splits_named(name: str) -> list[str]:
    """The splits that a name such as `instances_val2017` mentions, in order."""
    return [SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES]
