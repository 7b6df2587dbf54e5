"""Class folders, with or without `train/`, `val/` and `test/` above them, and optional boxes and masks."""

from pathlib import Path

from ccl.data.images import SUFFIXES, find_images
from ccl.data.layouts.attach import ANNOTATIONS, attach_boxes, attach_masks, mask_folder
from ccl.data.samples import SPLIT_NAMES, Listing, Sample, folded, splits_named, subfolders
from ccl.errors import UserError


def recognise(folder: Path) -> bool:
    inner = _image_folders(folder)
    return len(inner) >= 2 or any(path.name.lower() in SPLIT_NAMES for path in inner)


def read(listing: Listing, folder: Path) -> None:
    splits = _split_folders(folder)
    if splits:
        images = {
            split: _class_images(listing, _class_folders(listing, path)) for split, path in splits.items()
        }
    else:
        _refuse_inner_splits(folder)
        splits, images = {"train": folder}, {"train": _class_images(listing, _image_folders(folder))}
    teaching = "train" if "train" in images else max(images, key=lambda split: len(images[split]))
    for name, files in images[teaching].items():
        if not files:
            listing.note(listing.relative(splits[teaching] / name), "empty class folder")
    listing.classes = natural_order([name for name, files in images[teaching].items() if files])
    exact = {name: label for label, name in enumerate(listing.classes)}
    loose = {folded(name): label for name, label in exact.items()}

    prefix = len(listing.relative(folder / "x")) - 1
    for split, classes in images.items():
        labels = {name: exact.get(name, loose.get(folded(name))) for name in classes}
        if split == "test" and list(labels.values()) in ([], [None]):
            continue  # unlabelled: the images lie loose, or in one folder such as `unknown`
        _reject_loose_images(listing, split, splits[split])
        for name, label in labels.items():
            for file in classes[name]:
                if label is None:
                    listing.reject(split, file, f"unknown label: {teaching} has no images of {name!r}")
                else:
                    listing.add(split, Sample(file[prefix:], file, label))
    for other in _image_folders(folder) if folder not in splits.values() else ():
        if other not in splits.values() and any(inner.name in exact for inner in subfolders(other)):
            listing.note(listing.relative(other), "not read: only train, val and test are splits")
    attach_boxes(listing, folder)
    attach_masks(listing, folder)


def natural_order(names: list[str]) -> list[str]:
    """Sorted, and by value where every name is a number, so that folder `10` gets label 10."""
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)


def _image_folders(folder: Path) -> list[Path]:
    masks = mask_folder(folder)
    return [path for path in subfolders(folder) if path.name.lower() != ANNOTATIONS and path != masks]


def _class_folders(listing: Listing, split: Path) -> list[Path]:
    return [Path(e) for e in listing.entries(split) if e.is_dir() and e.name.lower() != ANNOTATIONS]


def _split_folders(folder: Path) -> dict[str, Path]:
    """Empty if the folders are classes. A name such as `seg_test` counts where a split has no plainer one."""
    inner = _image_folders(folder)
    plain = [(SPLIT_NAMES[path.name.lower()], path) for path in inner if path.name.lower() in SPLIT_NAMES]
    mentioned = [(named[0], path) for path in inner if len(named := splits_named(path.name)) == 1]
    taken = dict(plain)
    found = plain + [(split, path) for split, path in mentioned if split not in taken and subfolders(path)]
    # A lone `train` of photos, or a `bullet_train`, is the vehicle.
    if (
        len(found) == 1
        and len(inner) > 1
        and not (plain and (subfolders(plain[0][1]) or "train" not in taken))
    ):
        return {}
    splits: dict[str, Path] = {}
    for split, path in found:
        if splits.setdefault(split, path) != path:
            raise UserError(f"both {splits[split]} and {path} look like the {split} split: move one")
    return splits


def _refuse_inner_splits(folder: Path) -> None:
    """Read as classes, such folders would put test images into training."""
    for outer in _image_folders(folder):
        for inner in subfolders(outer):
            if SPLIT_NAMES.get(inner.name.lower()) in ("val", "test"):
                raise UserError(
                    f"--data: {inner} looks like a split inside a class: arrange the folders as "
                    f"<split>/<class>/, or pass {outer} if that is the data set"
                )


def _class_images(listing: Listing, folders: list[Path]) -> dict[str, list[str]]:
    classes = {}
    for path in folders:
        base = listing.relative(path)
        classes[path.name] = [f"{base}/{name}" for name in find_images(path, listing.entries)]
    return classes


def _reject_loose_images(listing: Listing, split: str, folder: Path) -> None:
    for entry in listing.entries(folder):
        if not entry.is_dir() and entry.name.lower().endswith(SUFFIXES):
            listing.reject(split, listing.relative(Path(entry)), "unknown label: it is not in a class folder")
