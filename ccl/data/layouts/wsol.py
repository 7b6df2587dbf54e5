"""wsolevaluation: `metadata/<name>/<split>/` beside `dataset/<name>/`, with boxes or masks."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ccl.data.layouts.lists import integer, lines, numbers, posix
from ccl.data.samples import Listing, Problem, Sample, visible_entries
from ccl.errors import UserError


def recognise(folder: Path) -> bool:
    return bool(_data_sets(folder))


def read(listing: Listing, folder: Path) -> None:
    (metadata, images), *others = _data_sets(folder)
    if others:
        raise UserError(f"--data: {folder} holds several data sets: name one, such as {images}")
    for entry in listing.entries(metadata):
        if entry.name in ("train", "val", "test"):
            listing.splits[entry.name] = read_split(listing, Path(entry), listing.relative(images))
    # Its `val` is extra data, and some users hold no training images either.
    for split, samples in list(listing.splits.items()):
        listing.watched.update(str(PurePosixPath(sample.file).parent) for sample in samples)
        if split != "test" and not any((listing.root / sample.file).exists() for sample in samples):
            listing.problems.append(
                Problem(listing.relative(metadata / split), "none of its images is there")
            )
            del listing.splits[split]
    name_classes(listing)


def read_split(listing: Listing, folder: Path, images: str, labelled: bool = True) -> list[Sample]:
    """The samples of one metadata folder, with the labels as listed. Paths are taken below `images`."""
    listing.clip_boxes = False  # its counts rest on the boxes exactly as listed
    labels = {
        name: integer(place, cells[0]) for place, name, cells in _rows(listing, folder / "class_labels.txt")
    }
    sizes = {
        name: numbers(place, cells, 2) for place, name, cells in _rows(listing, folder / "image_sizes.txt")
    }
    boxes, masks, ignored = defaultdict(list), defaultdict(list), {}
    for place, name, cells in _rows(listing, folder / "localization.txt"):
        if len(cells) > 2:
            x0, y0, x1, y1 = numbers(place, cells, 4)
            boxes[name].append((x0, y0, x1, y1))
        else:
            masks[name].append(f"{images}/{posix(cells[0])}")
            if cells[1:]:
                ignored[name] = f"{images}/{posix(cells[1])}"

    samples = []
    for place, line in lines(listing, folder / "image_ids.txt"):
        name = posix(line)
        if labelled and labels.get(name, -1) < 0:
            listing.reject(folder.name, name, f"unknown label: none in class_labels.txt ({place})")
            continue
        if folder.name != "train" and (boxes or masks) and name not in boxes and name not in masks:
            listing.reject(folder.name, name, f"no box or mask in localization.txt ({place})")
        frame = (sizes[name][0], sizes[name][1]) if name in sizes and min(sizes[name]) > 0 else None
        truth = tuple(boxes.get(name, ())), frame, tuple(masks.get(name, ())), ignored.get(name)
        samples.append(Sample(name, f"{images}/{name}", labels.get(name, -1), *truth))
    return samples


def name_classes(listing: Listing) -> None:
    """Close the gaps in the labels, and name each class after its folder where it has one of its own."""
    folders = defaultdict(set)
    for samples in (
        list(listing.splits.values()) if "train" not in listing.splits else [listing.splits["train"]]
    ):
        for sample in samples:
            folders[sample.label].add(PurePosixPath(sample.name).parent.name)
    labels = sorted({sample.label for samples in listing.splits.values() for sample in samples})
    names = [next(iter(folders[label])) if len(folders[label]) == 1 else "" for label in labels]
    listing.classes = names if all(names) and len(set(names)) == len(names) else list(map(str, labels))
    positions = {label: position for position, label in enumerate(labels)}
    for split, samples in listing.splits.items():
        listing.splits[split] = [sample._replace(label=positions[sample.label]) for sample in samples]


def _data_sets(folder: Path) -> list[tuple[Path, Path]]:
    """(metadata, images) of each data set. `folder` is the root, or one folder in its `dataset/`."""
    if folder.parent.name == "dataset" and (folder.parent.parent / "metadata" / folder.name).is_dir():
        return [(folder.parent.parent / "metadata" / folder.name, folder)]
    if not (folder / "metadata").is_dir():
        return []
    pairs = [(Path(entry), folder / "dataset" / entry.name) for entry in visible_entries(folder / "metadata")]
    return [pair for pair in pairs if pair[1].is_dir()]


def _rows(listing: Listing, path: Path) -> Iterator[tuple[str, str, list[str]]]:
    if not path.exists():
        return
    for place, line in lines(listing, path):
        name, *cells = (cell.strip().strip('"') for cell in re.split("[,;\t]", line.rstrip(",;\t ")))
        if name and not cells:
            raise UserError(f"{place}: expected an image id, a comma and values, found {line[:80]!r}")
        if name:
            yield place, posix(name), cells
