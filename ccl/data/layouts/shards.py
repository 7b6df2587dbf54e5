"""WebDataset: uncompressed tar shards of `<key>.jpg` and `<key>.cls`, read in place by offset."""

import tarfile
from collections.abc import Iterator
from pathlib import Path

from ccl.data.images import SUFFIXES
from ccl.data.layouts.attach import ANNOTATIONS, attach_boxes
from ccl.data.layouts.lists import lines, posix
from ccl.data.samples import SPLIT_NAMES, Listing, Sample, splits_named, subfolders, visible_entries

ARCHIVES = (".tar", ".tar.gz", ".tgz")  # the compressed ones are refused by name
UNLABELLED = (b"", b"-1")  # what test sets hold whose labels are secret


def recognise(folder: Path) -> bool:
    # A tar file beside folders is more likely the archive that they came from.
    return any(
        all(inner.name.lower() == ANNOTATIONS for inner in subfolders(level))
        and any(entry.name.lower().endswith(ARCHIVES) for entry in visible_entries(level))
        for level in (folder, *(inner for inner in subfolders(folder) if inner.name.lower() in SPLIT_NAMES))
    )


def read(listing: Listing, folder: Path) -> None:
    for path in _shards(listing, folder):
        _read_shard(listing, path, next(iter(splits_named(str(path.relative_to(folder)))), "train"))

    labels = listing.taught_labels()
    listing.classes = list(map(str, labels))
    if (names := folder / "classes.txt").exists():
        listing.classes = [line for _, line in lines(listing, names)]
        taught, labels = set(labels), list(range(len(listing.classes)))
        if listing.splits.get("train") and (idle := [label for label in labels if label not in taught]):
            reason = (
                f"{len(idle)} class(es) without training images, such as {idle[0]}: line 1 must name label 0"
            )
            listing.note(listing.relative(names), reason)
    listing.renumber(labels)
    attach_boxes(listing, folder)


def _shards(listing: Listing, folder: Path) -> Iterator[Path]:
    for entry in listing.entries(folder):
        if entry.is_dir() and entry.name.lower() in SPLIT_NAMES:
            yield from _shards(listing, Path(entry))
        elif entry.name.lower().endswith(ARCHIVES):
            yield Path(entry)


def _read_shard(listing: Listing, path: Path, split: str) -> None:
    file = listing.relative(path)
    listing.watch(file)
    try:
        images, labels = _members(path)
    except (tarfile.TarError, OSError) as error:  # nothing says how many images are lost, so all use stops
        listing.reject(None, file, f"truncated, or not an uncompressed tar file: {error}")
        return
    if split == "test" and all(label in UNLABELLED for label in labels.values()):
        return

    keys = {key for key, _ in images}
    for key in sorted(labels.keys() - keys):
        listing.reject(split, f"{file}: {key}.cls", "missing file: the label has no image")
    for key, member in images:
        if labels.get(key, b"").isdigit():
            name = f"{path.stem}/{posix(member.name)}"
            listing.add(
                split, Sample(name, file, int(labels[key]), offset=member.offset_data, length=member.size)
            )
        elif key in labels or key.rpartition(".")[0] not in labels:  # `a.depth.png` is one more field of `a`
            listing.reject(
                split, f"{file}: {member.name}", f"unknown label: {key}.cls must hold a class number"
            )


def _members(path: Path) -> tuple[list[tuple[str, tarfile.TarInfo]], dict[str, bytes]]:
    """The images with their keys, and what each key's `.cls` holds."""
    images: list[tuple[str, tarfile.TarInfo]] = []
    labels: dict[str, bytes] = {}
    with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as shard:
        for member in shard:
            key, dot, suffix = member.name.rpartition(".")
            if not member.isfile() or member.name.rpartition("/")[2].startswith("."):
                continue
            if (dot + suffix).lower() in SUFFIXES:
                images.append((key, member))
            elif suffix.lower() == "cls":
                file.seek(member.offset_data)
                label = file.read(min(member.size, 32)).strip()
                if labels.setdefault(key, label) != label:
                    labels[key] = b"two labels"
        file.seek(shard.offset)
        # tarfile takes a cut or damaged header for the end of the archive.
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("its end is missing")
    return images, labels
