"""CUB-200-2011: `images/` and five lists joined by image id."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ccl.data.layouts.lists import box, integer, lines, one_each, posix
from ccl.data.samples import Box, Listing, Sample
from ccl.errors import UserError


def recognise(folder: Path) -> bool:
    return (folder / "images.txt").is_file() and (folder / "images").is_dir()


def read(listing: Listing, folder: Path) -> None:
    listing.published = True
    names = one_each(_rows(listing, folder / "classes.txt"))
    listing.classes = [names[key] for key in sorted(names)]
    positions = {key: position for position, key in enumerate(sorted(names))}  # a subset's labels have gaps
    labels = _integers(listing, folder / "image_class_labels.txt")
    in_training = _integers(listing, folder / "train_test_split.txt")
    boxes = _boxes(listing, folder / "bounding_boxes.txt")
    images = listing.relative(folder / "images")

    rows = list(_rows(listing, folder / "images.txt"))
    one_each(rows)
    for place, key, name in rows:
        if in_training.get(key) not in (0, 1):
            raise UserError(f"{place}: image {key} needs a 0 or a 1 in train_test_split.txt")
        split, file = "train" if in_training[key] else "test", f"{images}/{posix(name)}"
        if labels.get(key) not in positions:
            listing.reject(split, file, f"unknown label {labels.get(key)} for image {key} ({place})")
            continue
        if boxes is not None and key not in boxes and split == "test":
            listing.reject_truth(split, file, f"no box for image {key} in bounding_boxes.txt")
        listing.add(
            split, Sample(posix(name), file, positions[labels[key]], tuple(boxes[key]) if boxes else ())
        )


def _rows(listing: Listing, path: Path) -> Iterator[tuple[str, int, str]]:
    for place, line in lines(listing, path):
        key, *rest = line.split(maxsplit=1)
        if not rest:
            raise UserError(f"{place}: expected an id, a space and a value, found {line[:80]!r}")
        yield place, integer(place, key), rest[0]


def _integers(listing: Listing, path: Path) -> dict[int, int]:
    return one_each((place, key, integer(place, value)) for place, key, value in _rows(listing, path))


def _boxes(listing: Listing, path: Path) -> defaultdict[int, list[Box]] | None:
    if not path.exists():
        return None
    boxes = defaultdict(list)
    for place, key, value in _rows(listing, path):
        boxes[key].append(box(place, value.split(), extents=True))
    return boxes
