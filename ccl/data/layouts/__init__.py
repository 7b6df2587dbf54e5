"""Recognising a data folder. A layout is a module with `recognise(folder)` and `read(listing, folder)`."""

from pathlib import Path

from ccl.data.layouts import cub, folders, ilsvrc, shards, wsol
from ccl.data.samples import Listing, visible_entries
from ccl.errors import UserError

MAX_CLASSES = 100_000

LAYOUTS = {"cub": cub, "ilsvrc": ilsvrc, "wsolevaluation": wsol, "webdataset": shards, "folders": folders}


def read_layout(folder: Path) -> tuple[str, Listing]:
    """The name of the layout that `folder` holds, and everything that it lists."""
    listing = Listing(folder, watched={"."})
    name, start = _recognise(folder)
    listing.watched.add(listing.relative(start))
    LAYOUTS[name].read(listing, start)
    if len(listing.classes) > MAX_CLASSES:
        raise UserError(f"{folder} has {len(listing.classes):,} classes; the limit is {MAX_CLASSES:,}")
    if not any(listing.splits.values()):
        cause = f" ({listing.problems[0].file}: {listing.problems[0].reason})" if listing.problems else ""
        raise UserError(f"--data: {folder} holds no labelled images{cause}; see docs/data.md for the layouts")
    return name, listing


def _recognise(folder: Path, depth: int = 0) -> tuple[str, Path]:
    for name, layout in LAYOUTS.items():
        if layout.recognise(folder):
            return name, folder
    inner = [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]
    if len(inner) == 1 and depth < 2:  # an archive unpacked into a folder of its own
        return _recognise(inner[0], depth + 1)
    raise UserError(
        f"--data: no known layout in {folder}: it needs two or more class folders, "
        "or the files of CUB, Kaggle's ILSVRC, wsolevaluation or WebDataset"
    )
