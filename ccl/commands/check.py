"""`ccl check`: read a whole data set, list what is wrong with it, and draw a sample."""

from pathlib import Path
from typing import Any

import numpy as np

from ccl.data.geometry import WHOLE, boxes_in_view
from ccl.data.images import decode, read_sample, view
from ccl.data.index import Split, load_index
from ccl.data.sampler import shuffled
from ccl.files import atomic, make_result_folder
from ccl.report import overlays
from ccl.results import publish

TILES, TILE_SIDE = 8, 192  # a row for each split


def check(data: Path, out: Path) -> dict[str, Any]:
    index = load_index(data, rebuild=True)
    make_result_folder(out, data)
    if rows := [row for split in index.splits.values() if (row := _tiles(split))]:
        with atomic(out / "sample.png") as partial:
            overlays.sheet(rows).save(partial, "PNG")
    results = {
        "layout": index.layout,
        "classes": len(index.classes),
        "splits": {name: len(split) for name, split in index.splits.items()},
        "with_boxes": {name: int(split.columns["has_boxes"].sum()) for name, split in index.splits.items()},
        "with_masks": {name: int(split.columns["has_masks"].sum()) for name, split in index.splits.items()},
        "problems": [{"file": problem.file, "reason": problem.reason} for problem in index.problems],
    }
    return publish(results, out)


def _tiles(split: Split) -> list[Any]:
    """Readable images at random, those with boxes first."""
    order = shuffled(0, 0, len(split))
    order = order[split.columns["width"][order] > 0]
    tiles = []
    for position in order[np.argsort(~split.columns["has_boxes"][order], kind="stable")[:TILES]]:
        sample = split[position]
        photo = view(decode(read_sample(split.root, sample)), WHOLE, TILE_SIDE)
        tiles.append(overlays.with_boxes(photo, boxes_in_view(sample, WHOLE, TILE_SIDE), overlays.TRUE))
    return tiles
