"""Generated scenes in which each class of object usually comes with its own background.

In `train` and `val` the background gives the class away nine times in ten. In `test` it never does,
so a model that has learnt the background fails there. Boxes and masks are exact.
"""

import colorsys
import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ccl.errors import UserError
from ccl.files import make_folder

# A star's number of points, and the depth of the dents between them; with no dent it is a polygon.
SHAPES = {"burst": (9, 0.7), "diamond": (2, 1.0), "disc": (16, 1.0), "hexagon": (3, 1.0), "star": (5, 0.6)}
SIZES = {"train": 200, "val": 30, "test": 60}  # images of each class
USUAL_SHARE = 0.9


def write_scenes(out: Path, seed: int = 0, scale: float = 1.0) -> dict[str, int]:
    """Write class folders, `boxes.csv` and `masks/`. Returns the number of images in each split."""
    make_folder(out)
    if any(out.iterdir()):
        raise UserError(f"--out: {out} is not empty: choose a new folder for the scenes")
    rng = np.random.default_rng(seed)
    counts = {split: max(1, round(size * scale)) for split, size in SIZES.items()}
    rows: list[tuple] = [("file", "x0", "y0", "x1", "y1")]
    for split, count in counts.items():
        for label, name in enumerate(SHAPES):
            for folder in (out, out / "masks"):
                make_folder(folder / split / name)
            for number in range(count):
                usual = split != "test" and rng.random() < USUAL_SHARE
                setting = label if usual else (label + int(rng.integers(1, len(SHAPES)))) % len(SHAPES)
                image, mask = _scene(rng, label, setting)
                stem = f"{split}/{name}/{number:04d}"
                image.save(out / f"{stem}.jpg", quality=92)
                mask.save(out / "masks" / f"{stem}.png")
                rows.append((f"{stem}.jpg", *(mask.getbbox() or ())))
    with (out / "boxes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return {split: count * len(SHAPES) for split, count in counts.items()}


def _scene(rng: np.random.Generator, label: int, setting: int) -> tuple[Image.Image, Image.Image]:
    width, height = (int(side) for side in rng.integers(112, 161, 2))
    mask = _outline(rng, *list(SHAPES.values())[label], width, height)
    colour = _colour(rng, label / len(SHAPES), saturation=0.85, value=0.9)
    pixels = np.where(np.asarray(mask)[..., None], colour, _background(rng, setting, width, height))
    pixels = pixels + rng.normal(0, 6, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask


def _outline(rng: np.random.Generator, points: int, dent: float, width: int, height: int) -> Image.Image:
    radius = rng.uniform(0.17, 0.32) * min(width, height)
    centre = rng.uniform(radius + 2, np.array([width, height]) - radius - 2)
    angles = rng.uniform(0, 2 * np.pi) + np.arange(2 * points) * np.pi / points
    corners = centre + radius * np.tile([1, dent], points)[:, None] * np.stack(
        [np.cos(angles), np.sin(angles)], 1
    )
    mask = Image.new("1", (width, height))
    ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), fill=1)
    return mask


def _background(rng: np.random.Generator, setting: int, width: int, height: int) -> np.ndarray:
    """Muted stripes, whose hue and direction belong to the setting."""
    y, x = np.mgrid[:height, :width]
    angle = np.pi * setting / len(SHAPES) + rng.normal(0, 0.1)
    wave = np.sin((x * np.cos(angle) + y * np.sin(angle)) / rng.uniform(2.5, 4.5) + rng.uniform(0, 7))
    return _colour(rng, (setting + 2.5) / len(SHAPES), saturation=0.3, value=0.5) * (
        1 + 0.2 * wave[..., None]
    )


def _colour(rng: np.random.Generator, hue: float, saturation: float, value: float) -> np.ndarray:
    jitter = rng.uniform(-1, 1, 3) * (0.04, 0.1, 0.1)
    return 255 * np.array(
        colorsys.hsv_to_rgb((hue + jitter[0]) % 1, saturation + jitter[1], value + jitter[2])
    )
