"""Recognising a data folder. A layout is a module with `recognise(folder)` and `read(listing, folder)`."""

from collections import Counter
from pathlib import Path

from ccl.data.layouts import cub, folders, ilsvrc, shards, wsol
from ccl.data.samples import Listing, subfolders
from ccl.errors import UserError

MAX_CLASSES = 100_000

LAYOUTS = {"cub": cub, "ilsvrc": ilsvrc, "wsolevaluation": wsol, "webdataset": shards, "folders": folders}


def read_layout(folder: Path) -> tuple[str, Listing]:
    """The name of the layout that `folder` holds, and everything that it lists."""
    listing = Listing(folder)
    name, start = _recognise(listing, folder)
    LAYOUTS[name].read(listing, start)
    if len(listing.classes) > MAX_CLASSES:
        raise UserError(f"{folder} has {len(listing.classes):,} classes; the limit is {MAX_CLASSES:,}")
    for repeated, count in Counter(listing.classes).items():
        if count > 1:  # a model's classes are matched to a data set's by name
            raise UserError(
                f"{start / 'classes.txt'} has {count} classes named {repeated!r}: make them differ"
            )
    if not any(listing.splits.values()):
        cause = f" ({listing.problems[0].file}: {listing.problems[0].reason})" if listing.problems else ""
        raise UserError(f"--data: {folder} holds no labelled images{cause}; see docs/data.md for the layouts")
    return name, listing


def _recognise(listing: Listing, folder: Path, depth: int = 0) -> tuple[str, Path]:
    listing.watch(listing.relative(folder))
    for name, layout in LAYOUTS.items():
        if layout.recognise(folder):
            return name, folder
    inner = subfolders(folder)
    if len(inner) == 1 and depth < 2:  # an archive unpacked into a folder of its own
        return _recognise(listing, inner[0], depth + 1)
    raise UserError(
        f"--data: no known layout in {listing.root}: it needs two or more class folders, "
        "or the files of CUB, Kaggle's ILSVRC, wsolevaluation or WebDataset (see docs/data.md)"
    )
