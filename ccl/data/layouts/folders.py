"""Class folders, with or without `train/`, `val/` and `test/` above them, and optional boxes and masks."""

from pathlib import Path

from ccl.data.images import find_images
from ccl.data.layouts.attach import attach_boxes, attach_masks
from ccl.data.samples import SPLIT_NAMES, Listing, Problem, Sample, visible_entries
from ccl.errors import UserError

NOT_CLASSES = ("annotations", "masks")


def recognise(folder: Path) -> bool:
    names = [entry.name.lower() for entry in visible_entries(folder) if entry.is_dir()]
    return any(name in SPLIT_NAMES for name in names) or len(set(names) - set(NOT_CLASSES)) >= 2


def read(listing: Listing, folder: Path) -> None:
    splits = _split_folders(listing, folder)
    images = {split: _class_images(listing, path) for split, path in splits.items()}
    teaching = "train" if "train" in images else max(images, key=lambda split: len(images[split]))
    for name, files in images[teaching].items():
        if not files:
            listing.problems.append(Problem(listing.relative(splits[teaching] / name), "empty class folder"))
    listing.classes = natural_order([name for name, files in images[teaching].items() if files])
    labels = {name: label for label, name in enumerate(listing.classes)}

    prefix = len(listing.relative(folder / "x")) - 1
    for split, classes in images.items():
        for name, files in classes.items():
            for file in files:
                if name in labels:
                    listing.add(split, Sample(file[prefix:], file, labels[name]))
                else:
                    listing.reject(split, file, f"unknown label: {teaching} has no images of {name!r}")
    attach_boxes(listing, folder)
    attach_masks(listing, folder)


def natural_order(names: list[str]) -> list[str]:
    """Sorted, and by value where every name is a number, so that folder `10` gets label 10."""
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)


def _split_folders(listing: Listing, folder: Path) -> dict[str, Path]:
    splits: dict[str, Path] = {}
    for entry in listing.entries(folder):
        if entry.is_dir() and (split := SPLIT_NAMES.get(entry.name.lower())):
            if split in splits:
                raise UserError(
                    f"both {splits[split]} and {entry.path} look like the {split} split: move one"
                )
            splits[split] = Path(entry)
    return splits or {"train": folder}


def _class_images(listing: Listing, folder: Path) -> dict[str, list[str]]:
    classes = {}
    for entry in listing.entries(folder):
        if entry.is_dir() and entry.name.lower() not in NOT_CLASSES:
            base = listing.relative(Path(entry))
            classes[entry.name] = [f"{base}/{name}" for name in find_images(Path(entry), listing.entries)]
    return classes
