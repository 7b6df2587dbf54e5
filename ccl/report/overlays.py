"""Heatmaps and boxes drawn over photos."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

PREDICTED, TRUE = "#00e676", "#ffffff"
GAP = 4  # pixels between the tiles of a sheet


def shrunk(photo: Image.Image, side: int) -> Image.Image:
    """To at most `side` pixels a side. Pillow's `thumbnail` can leave a thin photo with no pixels."""
    scale = min(1, side / max(photo.size))
    width, height = (max(1, round(length * scale)) for length in photo.size)
    return photo.resize((width, height), reducing_gap=2)


def with_heatmap(photo: Image.Image, scores: np.ndarray) -> Image.Image:
    """`scores` run from 0 to 1, at any size."""
    grey = cv2.resize((scores.clip(0, 1) * 255).astype(np.uint8), photo.size, interpolation=cv2.INTER_LINEAR)
    colours = cv2.cvtColor(cv2.applyColorMap(grey, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
    return Image.blend(photo, Image.fromarray(colours), 0.5)


def with_boxes(photo: Image.Image, boxes: Iterable[Sequence[float]], colour: str) -> Image.Image:
    """Each line has a dark edge, so that it shows on any photo."""
    photo = photo.copy()
    pen, width = ImageDraw.Draw(photo), max(2, round(max(photo.size) / 250))
    for x0, y0, x1, y1 in boxes:
        corners = min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)
        pen.rectangle(corners, outline="black", width=width + 1)
        pen.rectangle(corners, outline=colour, width=width)
    return photo


def sheet(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Tiles of one size, in a grid."""
    width, height = (side + GAP for side in rows[0][0].size)
    page = Image.new("RGB", (width * max(map(len, rows)) - GAP, height * len(rows) - GAP), "white")
    for y, row in enumerate(rows):
        for x, tile in enumerate(row):
            page.paste(tile, (x * width, y * height))
    return page
