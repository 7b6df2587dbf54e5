"""Matching the box and mask files that lie in a data folder to its images."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ccl.data.images import SUFFIXES, find_files, find_images
from ccl.data.layouts.annotations import Annotation, Objects, own_boxes, read_coco, read_csv, read_voc
from ccl.data.layouts.lists import OtherFileError
from ccl.data.samples import SPLIT_NAMES, Listing, folded, splits_named, subfolders, visible_entries
from ccl.errors import UserError

ANNOTATIONS = "annotations"
BOX_FILES = (".xml", ".json", ".csv", ".tsv")

Position = tuple[str, int]  # a split, and a place in it


def attach_boxes(listing: Listing, folder: Path) -> None:
    files = _box_files(listing, folder)
    if not files:
        return
    images = _Images(listing)
    found: dict[Position, list[Annotation]] = defaultdict(list)
    for path in files:
        for annotation in _read(listing, path, folder):
            if not annotation.objects and not annotation.fault:
                continue
            if position := images.find(annotation):
                found[position].append(annotation)
                if path.suffix.lower() == ".xml":
                    listing.sidecars.setdefault(position[0], []).append(listing.relative(path))
                continue
            reason = annotation.fault or f"missing file: a box is listed for {annotation.image}"
            if (split := _split_of(annotation)) in listing.splits and not annotation.fault:
                listing.reject_truth(split, annotation.place, reason)
            else:
                listing.note(annotation.place, reason)
    for position, annotations in found.items():
        _give_boxes(listing, position, annotations, images.labels)


def _give_boxes(
    listing: Listing, at: Position, annotations: list[Annotation], labels: dict[str, int]
) -> None:
    split, sample = at[0], listing.splits[at[0]][at[1]]
    objects: Objects = [item for annotation in annotations for item in annotation.objects]
    boxes = own_boxes(objects, folded(listing.classes[sample.label]), labels)
    frames = {annotation.frame for annotation in annotations if annotation.frame}
    for annotation in annotations:
        if annotation.fault:
            listing.reject_truth(split, annotation.place, annotation.fault)
    if objects and not boxes:
        listing.reject_truth(split, sample.origin, f"bad box: {annotations[0].place} gives it another class")
    if len(frames) > 1:
        listing.reject_truth(split, sample.origin, "size mismatch: its box files give different sizes")
    else:
        listing.splits[split][at[1]] = sample._replace(boxes=boxes, frame=next(iter(frames), None))


def _box_files(listing: Listing, folder: Path) -> list[Path]:
    """The XML, JSON and CSV files in the folders that were listed, and below any `annotations/` among them."""
    files: list[Path] = []
    for listed in sorted(listing.root / name for name in listing.watched):
        for entry in visible_entries(listed) if listed.is_relative_to(folder) and listed.is_dir() else ():
            if entry.is_dir() and entry.name.lower() == ANNOTATIONS:
                files += (Path(entry, name) for name in find_files(Path(entry), BOX_FILES, listing.entries))
            elif entry.name.lower().endswith(BOX_FILES) and not entry.is_dir():
                files.append(Path(entry))
    return list(dict.fromkeys(files))


def _read(listing: Listing, path: Path, folder: Path) -> Iterator[Annotation]:
    """`image` becomes the path from `folder` that the file's own place suggests."""
    here = [part for part in path.parent.relative_to(folder).parts if part.lower() != ANNOTATIONS]
    kind = path.suffix.lower()
    if not here and kind != ".xml" and len(named := splits_named(path.stem)) == 1:
        here = named  # a table of one split, such as instances_val.json
    read = read_coco if kind == ".json" else read_csv
    try:
        for annotation in [read_voc(path)] if kind == ".xml" else read(listing, path):
            yield annotation._replace(image="/".join([*here, annotation.image]))
    except OtherFileError as error:
        if re.search("box|annot|coco|instances", listing.relative(path).lower()):
            raise
        listing.note(listing.relative(path), f"not read as boxes: {error}")


def _bare(name: str) -> str:
    """A path for matching, without its image suffix."""
    name = folded(name)
    return name.rpartition(".")[0] if name.endswith(SUFFIXES) else name


def _split_of(annotation: Annotation) -> str | None:
    """The innermost folder that is named after a split, since a path may begin on someone else's disk."""
    named = [SPLIT_NAMES[part] for part in folded(annotation.image).split("/")[:-1] if part in SPLIT_NAMES]
    return named[-1] if named else None


class _Images:
    """Finds an annotation's image: by its whole path, or else by its file name and whatever else it says."""

    def __init__(self, listing: Listing) -> None:
        self.splits = listing.splits
        self.labels = {folded(name): label for label, name in enumerate(listing.classes)}
        self.by_path: dict[str, list[Position]] = defaultdict(list)
        self.by_stem: dict[str, list[Position]] = defaultdict(list)
        for split, samples in listing.splits.items():
            for place, sample in enumerate(samples):
                path, position = _bare(sample.name), (split, place)
                self.by_path[path].append(position)
                self.by_stem[path.rpartition("/")[2]].append(position)

    def find(self, annotation: Annotation) -> Position | None:
        path = _bare(annotation.image)
        candidates = self.by_path.get(path) or self._not_contradicted(annotation, path)
        if len(candidates) < 2:
            return next(iter(candidates), None)
        parts = set(folded(annotation.image).split("/"))
        labels = {self.labels.get(folded(name or "")) for name, _ in annotation.objects}

        def agreement(candidate: Position) -> tuple[int, bool]:
            sample = self.splits[candidate[0]][candidate[1]]
            return len(parts.intersection(folded(sample.name).split("/"))), sample.label in labels

        best = max(map(agreement, candidates))
        first, *ties = (candidate for candidate in candidates if agreement(candidate) == best)
        if ties:
            a, b = (self.splits[split][place].name for split, place in (first, ties[0]))
            raise UserError(
                f"{annotation.place}: {annotation.image} could be {a} or {b}: give its whole path"
            )
        return first

    def _not_contradicted(self, annotation: Annotation, path: str) -> list[Position]:
        """A box for a lost `test/cat/1.jpg` must not pass to `train/cat/1.jpg` or `test/dog/1.jpg`."""
        *folders, stem = path.split("/")
        split = _split_of(annotation) if len(self.splits) > 1 else None
        label = self.labels.get(folders[-1]) if folders and folders[-1] not in SPLIT_NAMES else None
        if split and len(folders) > 1 and folders[-2] in SPLIT_NAMES and folders[-1] in self.labels:
            split, label = SPLIT_NAMES[folders[-2]], self.labels[folders[-1]]  # the class may be `train`
        return [
            (own, place)
            for own, place in self.by_stem.get(stem, ())
            if split in (None, own) and label in (None, self.splits[own][place].label)
        ]


def mask_folder(folder: Path) -> Path | None:
    """`masks/`, if it holds folders. With photos alone in it, it is a class."""
    return next(
        (path for path in subfolders(folder) if path.name.lower() == "masks" and subfolders(path)), None
    )


def attach_masks(listing: Listing, folder: Path) -> None:
    """The mask of `train/cat/a.jpg` is `masks/train/cat/a.png`."""
    if not (top := mask_folder(folder)):
        return
    base = listing.relative(top)
    masks = {_bare(name): f"{base}/{name}" for name in find_images(top, listing.entries)}
    unused = dict(masks)
    for samples in listing.splits.values():
        for place, sample in enumerate(samples):
            if mask := masks.get(_bare(sample.name)):
                samples[place] = sample._replace(masks=(mask,))
                unused.pop(_bare(sample.name), None)
    for mask in unused.values():
        listing.note(mask, "missing file: the mask has no image at the same path")
