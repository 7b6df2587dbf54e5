"""The one index of samples: built once, cached outside the data folder, and mapped into memory."""

import json
import os
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from ccl.console import progress
from ccl.data.images import digest
from ccl.data.layouts import read_layout
from ccl.data.samples import Listing, Problem, Sample, file_state
from ccl.data.verify import verify
from ccl.errors import UserError
from ccl.files import atomic, make_folder

CACHE_VERSION = 2
WATCH_LIMIT = 200_000  # in a larger split only the folders are watched, not each image
CRC_RESIDUE = 0x2144DF1C  # the CRC-32 of any bytes that end with their own CRC-32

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
        name, file, _, boxes, frame, masks, *rest = values
        truth = tuple(map(tuple, boxes)), frame and tuple(frame), tuple(masks)
        return Sample(name, file, int(row["label"]), *truth, *rest)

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
    spoiling: list[Problem]  # the problems that leave an image out, or stop an evaluation
    problem_count: int
    packed_problems: (
        np.ndarray
    )  # a resized copy of a data set has one for each image, and few callers want them

    @property
    def problems(self) -> list[Problem]:
        return [Problem(*values) for values in _from_json(self.packed_problems)]


def load_index(folder: str | Path, rebuild: bool = False, cache: Path | None = None) -> Index:
    """The index of a data folder, from the cache unless the folder has changed."""
    root = Path(os.path.abspath(folder))  # noqa: PTH100 - links stay: a layout may lie beside the link
    if not root.is_dir():
        raise UserError(f"--data: {folder} is not a folder")
    file = cache_file(root, cache)
    if not rebuild and (index := _cached(root, file)):
        return index
    make_folder(file.parent, "CCL_CACHE")
    with FileLock(file.with_suffix(".lock")):  # one rank builds while the others wait
        if not rebuild and (index := _cached(root, file)):
            return index
        write_arrays(file, _build(root))
        return _as_index(root, read_arrays(file))


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CCL_CACHE") or base / "ccl")


def cache_file(root: Path, cache: Path | None = None) -> Path:
    return (cache or cache_folder()) / "index" / f"{digest(os.fsencode(root))}.v{CACHE_VERSION}.bin"


def write_arrays(file: Path, arrays: dict[str, np.ndarray]) -> None:
    """One file, so that it is replaced whole: a line of JSON with each array's size, the bytes, and a CRC-32."""
    sizes = json.dumps({name: array.nbytes for name, array in arrays.items()}).encode() + b"\n"
    checksum = 0
    with atomic(file) as partial, partial.open("wb") as stream:
        for part in (memoryview(sizes), *(array.view(np.uint8).data for array in arrays.values())):
            stream.write(part)
            checksum = zlib.crc32(part, checksum)
        stream.write(checksum.to_bytes(4, "little"))


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    """The bytes of each array, mapped rather than loaded. Raises ValueError if the file is damaged."""
    with file.open("rb") as stream:
        checksum = 0
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
        if checksum != CRC_RESIDUE:
            raise ValueError(f"{file} is damaged")
        stream.seek(0)
        sizes = json.loads(line := stream.readline())
        content = np.asarray(np.memmap(stream, np.uint8, "r", len(line)))
    return dict(zip(sizes, np.split(content, np.cumsum(list(sizes.values())))[:-1], strict=True))


def _cached(root: Path, file: Path) -> Index | None:
    try:
        arrays = read_arrays(file)
    except (OSError, ValueError):
        return None
    watched, stamp = _from_json(arrays["watched"])
    return _as_index(root, arrays) if stamp == _stamp(file_state(root, name) for name in watched) else None


def _as_index(root: Path, arrays: dict[str, np.ndarray]) -> Index:
    layout, classes, names, spoiling, count = _from_json(arrays["header"])
    splits = {
        name: Split(name, root, arrays[f"{name}.columns"].view(COLUMNS), arrays[f"{name}.records"])
        for name in names
    }
    return Index(root, layout, classes, splits, [Problem(*p) for p in spoiling], count, arrays["problems"])


def _build(root: Path) -> dict[str, np.ndarray]:
    layout, listing = read_layout(root)
    _watch_images(listing)  # before they are opened, so that a change meanwhile is noticed
    seen: dict[str, tuple[str, str]] = {}
    arrays: dict[str, np.ndarray] = {}
    names = []
    with progress("Checking images", sum(map(len, listing.splits.values()))) as advance:
        for name in ("train", "val", "test"):
            columns, records = pack(listing, name, seen, advance)
            if len(columns):
                names.append(name)
                arrays |= {f"{name}.columns": columns, f"{name}.records": records}
            elif name != "train" and (lost := [p for p in listing.problems if p.spoils and p.split == name]):
                # Otherwise another split would take its role in silence.
                listing.reject(None, lost[0].file, f"{lost[0].reason}, and no other {name} image can be used")
    spoiling = [problem for problem in listing.problems if problem.spoils]
    for problem in spoiling:  # mending a file in place is noticed in a split of any size
        listing.watch(problem.file)
    return arrays | {
        "header": _to_json([layout, listing.classes, names, spoiling, len(listing.problems)]),
        "problems": _to_json(listing.problems),
        "watched": _to_json([list(listing.watched), _stamp(listing.watched.values())]),
    }


def pack(
    listing: Listing, split: str, seen: dict[str, tuple[str, str]], advance: Callable
) -> tuple[np.ndarray, np.ndarray]:
    columns, records, count = np.zeros(len(listing.splits.setdefault(split, [])), COLUMNS), bytearray(), 0
    for count, (sample, size, _) in enumerate(verify(listing, split, seen), 1):
        record, key = json.dumps(sample, separators=(",", ":")).encode(), zlib.crc32(os.fsencode(sample.name))
        truth = bool(sample.boxes), bool(sample.masks)
        columns[count - 1] = (sample.label, *size, key, len(records), len(record), *truth)
        records += record
        if count % 256 == 0:
            advance(256)
    return columns[:count], np.frombuffer(records, np.uint8)


def _watch_images(listing: Listing) -> None:
    for split, samples in listing.splits.items():
        few = len(samples) <= WATCH_LIMIT
        for sample in samples:
            for name in filter(None, (sample.file, *sample.masks, sample.ignore)):
                listing.watch(name.rpartition("/")[0] or ".")
                if few:
                    listing.watch(name)
        for name in listing.sidecars.get(split, ()) if few else ():
            listing.watch(name)


def _stamp(states: Iterable[tuple[int, ...]]) -> str:
    return digest(repr(list(states)).encode())


def _to_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _from_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())
