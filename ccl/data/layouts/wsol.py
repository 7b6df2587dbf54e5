"""wsolevaluation: `metadata/<name>/<split>/` beside `dataset/<name>/`, with boxes or masks."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ccl.data.layouts.lists import box, frame, integer, lines, one_each, posix
from ccl.data.samples import Listing, Sample, subfolders
from ccl.errors import UserError

SEPARATORS = ",;\t"


def recognise(folder: Path) -> bool:
    return bool(_data_sets(folder))


def read(listing: Listing, folder: Path) -> None:
    (metadata, images), *others = _data_sets(folder)
    if others:
        raise UserError(f"--data: {folder} holds several data sets: name one, such as {images}")
    for entry in listing.entries(metadata):
        if entry.is_dir() and entry.name in ("train", "val", "test"):
            listing.splits[entry.name] = read_split(listing, Path(entry), listing.relative(images))
    # Its `val` is extra data, and some users hold no training images either.
    for split, samples in list(listing.splits.items()):
        for name in {sample.file.rpartition("/")[0] for sample in samples}:
            listing.watch(name)
        present = (os.path.lexists(listing.root / sample.file) for sample in samples)
        if split != "test" and samples and not any(present):
            listing.note(listing.relative(metadata / split), "missing: none of its images is there")
            listing.problems = [problem for problem in listing.problems if problem.split != split]
            del listing.splits[split]
    _name_classes(listing)


def read_split(listing: Listing, folder: Path, images: str, labelled: bool = True) -> list[Sample]:
    """The samples of one metadata folder, with the labels as listed. Paths are taken below `images`."""
    listing.clip_boxes, listing.published = False, True  # its counts rest on the boxes exactly as listed
    listing.watch(listing.relative(folder))
    rows = _rows(listing, folder / "class_labels.txt") if labelled else ()
    labels = one_each((place, name, integer(place, " ".join(cells))) for place, name, cells in rows)
    rows = _rows(listing, folder / "image_sizes.txt")
    sizes = one_each((place, name, frame(place, cells)) for place, name, cells in rows)
    boxes, masks, ignored = defaultdict(list), defaultdict(list), {}
    for place, name, cells in _rows(listing, folder / "localization.txt"):
        if len(cells) > 2:
            boxes[name].append(box(place, cells))
        else:
            masks[name].append(f"{images}/{posix(cells[0])}")
            if cells[1:]:
                ignored[name] = f"{images}/{posix(cells[1])}"

    samples = []
    for place, line in lines(listing, folder / "image_ids.txt"):
        name = posix(line.rstrip(SEPARATORS).strip('"'))
        if not name:
            continue
        file = f"{images}/{name}"
        if labelled and labels.get(name, -1) < 0:
            listing.reject(folder.name, file, f"unknown label: none in class_labels.txt ({place})")
            continue
        if folder.name != "train" and (boxes or masks) and name not in boxes and name not in masks:
            listing.reject_truth(folder.name, name, f"no box or mask in localization.txt ({place})")
        truth = tuple(boxes.get(name, ())), sizes.get(name), tuple(masks.get(name, ())), ignored.get(name)
        samples.append(Sample(name, file, labels.get(name, -1), *truth))
    if labels and not samples:
        listing.reject(folder.name, listing.relative(folder / "image_ids.txt"), "it lists no labelled image")
    return samples


def _name_classes(listing: Listing) -> None:
    """Close the gaps in the labels, and name each class after its folder where it has one of its own."""
    folders = defaultdict(set)
    for sample in listing.splits.get("train") or itertools.chain(*listing.splits.values()):
        folders[sample.label].add(sample.name.rpartition("/")[0].rpartition("/")[2])
    labels = listing.taught_labels()
    names = [next(iter(folders[label])) if len(folders[label]) == 1 else "" for label in labels]
    listing.classes = names if all(names) and len(set(names)) == len(names) else list(map(str, labels))
    listing.renumber(labels)


def _data_sets(folder: Path) -> list[tuple[Path, Path]]:
    """(metadata, images) of each data set. `folder` is the root, or one folder in its `dataset/`."""
    if folder.parent.name == "dataset" and (folder.parent.parent / "metadata" / folder.name).is_dir():
        return [(folder.parent.parent / "metadata" / folder.name, folder)]
    if not (folder / "metadata").is_dir():
        return []
    pairs = [(inner, folder / "dataset" / inner.name) for inner in subfolders(folder / "metadata")]
    return [pair for pair in pairs if pair[1].is_dir()]


def _rows(listing: Listing, path: Path) -> Iterator[tuple[str, str, list[str]]]:
    if not path.exists():
        return
    for place, line in lines(listing, path):
        name, *cells = (
            cell.strip().strip('"') for cell in re.split(f"[{SEPARATORS}]", line.rstrip(SEPARATORS + " "))
        )
        if name and not cells:
            raise UserError(f"{place}: expected an image id, a comma and values, found {line[:80]!r}")
        if name:
            yield place, posix(name), cells
