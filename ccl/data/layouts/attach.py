"""Matching the box and mask files that lie in a data folder to its images."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ccl.data.images import find_images
from ccl.data.layouts.annotations import Annotation, read_coco, read_csv, read_voc
from ccl.data.layouts.lists import NoHeaderError
from ccl.data.samples import SPLIT_NAMES, Listing, Problem, visible_entries
from ccl.errors import UserError


def _key(name: str) -> str:
    """macOS stores accents decomposed, and tables made elsewhere hold them composed."""
    return unicodedata.normalize("NFC", name).lower()


def _annotations(listing: Listing, folder: Path) -> Iterator[Annotation]:
    """The boxes in every XML, JSON and CSV file of the folders that were listed, and of `annotations/`."""
    for entry in listing.entries(folder):
        if entry.is_dir() and entry.name.lower() == "annotations":
            list(find_images(Path(entry), listing.entries))  # visits every folder below it
    for name in sorted(listing.watched):
        if not (listing.root / name).is_relative_to(folder) or not (listing.root / name).is_dir():
            continue
        for entry in visible_entries(listing.root / name):
            kind = entry.name.lower().rpartition(".")[2]
            if kind in ("xml", "json", "csv", "tsv") and entry.is_file():
                yield from _read_annotations(listing, Path(entry), kind, folder)


def _read_annotations(listing: Listing, path: Path, kind: str, folder: Path) -> Iterator[Annotation]:
    """`image` becomes the path from `folder` that the file's own place suggests."""
    listing.watched.add(listing.relative(path))
    here = [part for part in path.parent.relative_to(folder).parts if part.lower() != "annotations"]
    if not here:  # a table named after one split, such as instances_val.json
        here = [word for word in re.findall("[a-z]+", path.stem.lower()) if word in SPLIT_NAMES][:1]
    read = {"xml": lambda: [read_voc(path)], "json": lambda: read_coco(listing, path)}
    try:
        for annotation in read.get(kind, lambda: read_csv(listing, path))():
            yield annotation._replace(image="/".join([*here, annotation.image]))
    except NoHeaderError as error:
        if re.search("box|annot", listing.relative(path).lower()):
            raise
        listing.problems.append(Problem(listing.relative(path), f"not read as boxes: {error}"))


def attach_boxes(listing: Listing, folder: Path) -> None:
    annotations = [found for found in _annotations(listing, folder) if found.objects]
    if not annotations:
        return
    by_stem = defaultdict(list)
    for split, samples in listing.splits.items():
        for position, sample in enumerate(samples):
            by_stem[_key(PurePosixPath(sample.name).stem)].append((split, position))
    classes = set(map(_key, listing.classes))
    for annotation in annotations:
        path = PurePosixPath(_key(annotation.image))
        candidates = by_stem.get(path.stem, []) + (by_stem.get(path.name, []) if path.suffix else [])
        if not candidates:
            listing.problems.append(Problem(annotation.place, f"box for a missing image, {annotation.image}"))
            continue
        split, position = _closest(listing, annotation, candidates)
        sample = listing.splits[split][position]
        others = classes - {_key(listing.classes[sample.label])}  # their objects are not this image's answer
        boxes = tuple(box for name, box in annotation.objects if _key(name or "") not in others)
        if not boxes:
            listing.problems.append(Problem(sample.file, f"{annotation.place} gives it another class"))
        frame = annotation.frame or sample.frame
        listing.splits[split][position] = sample._replace(boxes=sample.boxes + boxes, frame=frame)


def _closest(listing: Listing, annotation: Annotation, candidates: list[tuple[str, int]]) -> tuple[str, int]:
    """Of the images with the annotation's file stem, the one that shares most of its path, then its class."""
    parts = set(_key(annotation.image).split("/"))
    names = {_key(name) for name, _ in annotation.objects if name}

    def agreement(candidate: tuple[str, int]) -> tuple[int, bool]:
        own = _key(listing.splits[candidate[0]][candidate[1]].name).split("/")
        return len(parts.intersection(own)), bool(names.intersection(own))

    best = max(map(agreement, candidates))
    first, *ties = (candidate for candidate in candidates if agreement(candidate) == best)
    if ties:
        a, b = (listing.splits[split][position].name for split, position in (first, ties[0]))
        raise UserError(f"{annotation.place}: {annotation.image} could be {a} or {b}: give its whole path")
    return first


def attach_masks(listing: Listing, folder: Path) -> None:
    """The mask of `train/cat/a.jpg` is `masks/train/cat/a.png`."""
    for entry in visible_entries(folder):
        if entry.is_dir() and entry.name.lower() == "masks":
            base = listing.relative(Path(entry))
            masks = {name.rpartition(".")[0]: name for name in find_images(Path(entry), listing.entries)}
            for samples in listing.splits.values():
                for position, sample in enumerate(samples):
                    if mask := masks.get(sample.name.rpartition(".")[0]):
                        samples[position] = sample._replace(masks=(f"{base}/{mask}",))
