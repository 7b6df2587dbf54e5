"""`ccl check`: read a whole data set, list what is wrong with it, and draw a sample."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ccl.data.geometry import WHOLE, boxes_in_view
from ccl.data.images import decode, read_mask, read_sample, view
from ccl.data.index import Split, load_index
from ccl.data.sampler import shuffled
from ccl.data.samples import Sample
from ccl.files import atomic, make_result_folder
from ccl.report import overlays
from ccl.results import plain, publish

TILES, TILE_SIDE = 8, 192  # a row for each split
CAPTION = 16  # pixels


def check(data: Path, out: Path) -> dict[str, Any]:
    make_result_folder(out, data)
    index = load_index(data, rebuild=True)
    if rows := [row for split in index.splits.values() if (row := _tiles(split, index.classes))]:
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


def _tiles(split: Split, classes: list[str]) -> list[Image.Image]:
    """Readable images at random, those with boxes or masks first."""
    order = shuffled(0, 0, len(split))
    order = order[split.columns["width"][order] > 0]
    annotated = (split.columns["has_boxes"] | split.columns["has_masks"])[order]
    chosen = order[np.argsort(~annotated, kind="stable")[:TILES]]
    return [_tile(split, split[position], classes) for position in chosen]


def _tile(split: Split, sample: Sample, classes: list[str]) -> Image.Image:
    """The photo with its boxes, darkened outside its masks, above its split and class."""
    photo = view(decode(read_sample(split.root, sample)), WHOLE, TILE_SIDE)
    if sample.masks:
        inside = np.logical_or.reduce([read_mask(split.root / mask, TILE_SIDE) for mask in sample.masks])
        photo = Image.composite(photo, photo.point(lambda value: value // 3), Image.fromarray(inside))
    tile = Image.new("RGB", (TILE_SIDE, TILE_SIDE + CAPTION), "white")
    tile.paste(overlays.with_boxes(photo, boxes_in_view(sample, WHOLE, TILE_SIDE), overlays.TRUE))
    ImageDraw.Draw(tile).text((2, TILE_SIDE + 2), plain(f"{split.name}: {classes[sample.label]}"), "black")
    return tile
