"""WebDataset: uncompressed tar shards of `<key>.jpg` and `<key>.cls`, read in place by offset."""

import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ccl.data.images import SUFFIXES
from ccl.data.layouts.attach import attach_boxes
from ccl.data.layouts.lists import lines, posix
from ccl.data.samples import SPLIT_NAMES, Listing, Sample, visible_entries
from ccl.errors import UserError


def recognise(folder: Path) -> bool:
    entries = visible_entries(folder)
    inner = [entry for entry in entries if entry.is_dir()]
    splits = [
        found
        for entry in inner
        if entry.name.lower() in SPLIT_NAMES
        for found in visible_entries(Path(entry))
    ]
    # A tar file beside folders is more likely the archive that they came from.
    return any(
        any(entry.name.endswith(".tar") for entry in level) and not any(entry.is_dir() for entry in level)
        for level in (entries, splits)
    )


def read(listing: Listing, folder: Path) -> None:
    for path in _shards(listing, folder):
        words = re.findall("[a-z]+", str(path.relative_to(folder)).lower())
        _read_shard(
            listing, path, next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")
        )

    if (folder / "classes.txt").exists():
        listing.classes = [line for _, line in lines(listing, folder / "classes.txt")]
        positions = {label: label for label in range(len(listing.classes))}
    else:
        teaching = listing.splits.get("train") or [s for samples in listing.splits.values() for s in samples]
        positions = {label: i for i, label in enumerate(sorted({sample.label for sample in teaching}))}
        listing.classes = list(map(str, positions))
    for split, samples in listing.splits.items():
        listing.splits[split] = [
            s._replace(label=positions[s.label]) for s in samples if s.label in positions
        ]
        for sample in samples:
            if sample.label not in positions:
                listing.reject(split, sample.origin, f"unknown label {sample.label}")
    attach_boxes(listing, folder)


def _shards(listing: Listing, folder: Path) -> Iterator[Path]:
    for entry in listing.entries(folder):
        if entry.is_dir() and entry.name.lower() in SPLIT_NAMES:
            yield from _shards(listing, Path(entry))
        elif entry.name.endswith(".tar"):
            yield Path(entry)


def _read_shard(listing: Listing, path: Path, split: str) -> None:
    file = listing.relative(path)
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, bytes] = defaultdict(bytes)
    try:
        with tarfile.open(path, "r:") as shard:
            for member in shard:
                key, dot, suffix = member.name.rpartition(".")
                if not member.isfile() or key.rpartition("/")[2].startswith("."):
                    continue
                if (dot + suffix).lower() in SUFFIXES:
                    images[key] = member
                elif suffix.lower() == "cls" and (label := shard.extractfile(member)):
                    labels[key] = label.read(32).strip()
            shard.fileobj.seek(shard.offset)
            # tarfile takes a cut or damaged header for the end of the archive.
            if shard.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is truncated")
    except (tarfile.TarError, OSError) as error:
        raise UserError(f"{path} is not a whole, uncompressed tar file: {error}") from error

    for key in sorted(labels.keys() - images.keys()):
        listing.reject(split, f"{file}: {key}.cls", "missing file: the label has no image")
    for key, member in images.items():
        if labels[key].isdigit():
            name = f"{path.stem}/{posix(member.name)}"
            listing.add(
                split, Sample(name, file, int(labels[key]), offset=member.offset_data, length=member.size)
            )
        else:
            listing.reject(
                split, f"{file}: {member.name}", f"unknown label: {key}.cls must hold a class number"
            )
