"""The one index of samples: built once, cached outside the data folder, and mapped into memory."""

import json
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock

from ccl.console import progress
from ccl.data.images import digest
from ccl.data.layouts import read_layout
from ccl.data.samples import Listing, Problem, Sample
from ccl.data.verify import verify
from ccl.errors import UserError
from ccl.files import atomic, make_folder, write_json

CACHE_VERSION = 1
WATCH_LIMIT = 200_000  # in a larger split only the folders are watched, not each image

# The columns that the sampler needs. The rest of a sample is JSON, at `start` in one array of bytes.
COLUMNS = np.dtype([
    ("label", "i4"), ("width", "i4"), ("height", "i4"), ("key", "u4"), ("start", "i8"), ("bytes", "i4"),
    ("has_boxes", "?"), ("has_masks", "?"),
])  # fmt: skip


@dataclass(frozen=True)
class Split:
    """Samples in a fixed order. An unusable image keeps its place, with a width of 0."""

    name: str
    root: Path
    columns: np.ndarray
    records: np.ndarray

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, index: int) -> Sample:
        row = self.columns[index]
        values = json.loads(self.records[row["start"] : row["start"] + row["bytes"]].tobytes())
        return Sample(*values)._replace(label=int(row["label"]))

    @property
    def annotated(self) -> bool:
        """Whether any image has a box or a mask."""
        return bool((self.columns["has_boxes"] | self.columns["has_masks"]).any())

    def select(self, name: str, rows: np.ndarray) -> Self:
        return replace(self, name=name, columns=self.columns[rows])

    def relabel(self, labels: np.ndarray) -> Self:
        columns = np.array(self.columns)
        columns["label"] = labels[columns["label"]]
        return replace(self, columns=columns)

    def fingerprint(self) -> str:
        """Equal for the same names and labels in the same order, wherever the folder lies."""
        return digest(self.columns["key"].tobytes() + self.columns["label"].tobytes())


@dataclass(frozen=True)
class Index:
    root: Path
    layout: str
    classes: list[str]
    splits: dict[str, Split]
    problems: list[Problem]


def load_index(folder: str | Path, rebuild: bool = False, cache: Path | None = None) -> Index:
    """The index of a data folder, from the cache unless the folder has changed."""
    root = Path(os.path.abspath(folder))  # noqa: PTH100 - links stay: a layout may lie beside the link
    if not root.is_dir():
        raise UserError(f"--data: {folder} is not a folder")
    cache = make_folder((cache or cache_folder()) / "index" / digest(os.fsencode(root)), "CCL_CACHE")
    with FileLock(cache / "lock"):  # one rank builds while the others wait
        index = None if rebuild else _open(root, cache)
        if index is None:
            _build(root, cache)
            index = _open(root, cache, check=False)
    assert index is not None
    return index


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CCL_CACHE") or base / "ccl")


def _open(root: Path, cache: Path, check: bool = True) -> Index | None:
    try:
        header = json.loads((cache / "index.json").read_bytes())
        if check and (
            header["version"] != CACHE_VERSION or header["stamp"] != _stamp(root, header["watched"])
        ):
            return None
        splits = {
            name: Split(
                name, root, *(np.load(cache / f"{name}.{part}.npy", "r") for part in ("columns", "records"))
            )
            for name in header["splits"]
        }
    except (OSError, ValueError, KeyError, EOFError):  # no cache yet, or a damaged one
        return None
    return Index(root, header["layout"], header["classes"], splits, [Problem(*p) for p in header["problems"]])


def _build(root: Path, cache: Path) -> None:
    (cache / "index.json").unlink(missing_ok=True)
    layout, listing = read_layout(root)
    watched = _watched(listing)
    stamp = _stamp(root, watched)  # before the images are opened, so that a change meanwhile is noticed
    seen: dict[str, tuple[str, str]] = {}
    names = [name for name in ("train", "val", "test") if listing.splits.get(name)]
    with progress("Checking images", sum(len(listing.splits[name]) for name in names)) as advance:
        for name in names:
            for part, array in _pack(listing, name, seen, advance).items():
                with atomic(cache / f"{name}.{part}.npy") as partial, partial.open("wb") as file:
                    np.save(file, array)
    header = {"version": CACHE_VERSION, "layout": layout, "classes": listing.classes, "splits": names}
    write_json(
        cache / "index.json", header | {"problems": listing.problems, "watched": watched, "stamp": stamp}
    )


def _pack(
    listing: Listing, split: str, seen: dict[str, tuple[str, str]], advance: Callable
) -> dict[str, np.ndarray]:
    columns, records, count = np.zeros(len(listing.splits[split]), COLUMNS), bytearray(), 0
    for count, (sample, size, _, _) in enumerate(verify(listing, split, seen), 1):
        record, key = json.dumps(sample, separators=(",", ":")).encode(), zlib.crc32(os.fsencode(sample.name))
        truth = bool(sample.boxes), bool(sample.masks)
        columns[count - 1] = (sample.label, *size, key, len(records), len(record), *truth)
        records += record
        if count % 256 == 0:
            advance(256)
    return {"columns": columns[:count], "records": np.frombuffer(records, np.uint8)}


def _watched(listing: Listing) -> list[str]:
    watched = set(listing.watched)
    for samples in listing.splits.values():
        for sample in samples:
            watched.add(sample.file.rpartition("/")[0] or ".")
            if len(samples) <= WATCH_LIMIT or sample.length >= 0:
                watched.update(filter(None, (sample.file, *sample.masks, sample.ignore)))
    return sorted(watched)


def _stamp(root: Path, watched: list[str]) -> str:
    state = []
    for name in watched:
        try:
            status = os.stat(f"{root}/{name}")  # noqa: PTH116 - several times as fast as pathlib
            state.append((status.st_size, status.st_mtime_ns))
        except (OSError, ValueError):
            state.append((-1, -1))
    return digest(np.array(state, np.int64).tobytes())
