"""Score maps on disk, as wsolevaluation holds them: one `<image id>.npy` per image."""

from pathlib import Path

import cv2
import numpy as np

from ccl.errors import UserError
from ccl.evaluation.scoring import FRAME
from ccl.files import atomic, make_folder, stays_inside

MAX_SIDE = 16_384


def save_scoremap(folder: Path, name: str, scores: np.ndarray) -> None:
    assert stays_inside(name), "the index refuses other names"
    path = folder / f"{name}.npy"
    make_folder(path.parent)
    with atomic(path, sync=False) as partial, partial.open("wb") as file:
        np.save(file, scores)


def load_scoremap(folder: Path, name: str) -> tuple[np.ndarray, bool]:
    """A map as float64 [224, 224], and whether it had to be resized."""
    path = folder / f"{name}.npy"
    try:
        scores = np.lib.format.open_memmap(path, "r")
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing: --scoremap_root needs a map for every image") from error
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} is not a whole .npy file of numbers") from error
    if (
        scores.ndim != 2
        or scores.dtype.kind not in "fiub"
        or not 0 < min(scores.shape) <= max(scores.shape) <= MAX_SIDE
    ):
        raise UserError(
            f"{path} must be a 2-D map of numbers, at most {MAX_SIDE} a side, not {scores.dtype} {scores.shape}"
        )
    values = np.array(scores, np.float64, order="C")
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 1:
        found = "holds NaN" if np.isnan(low) else f"runs from {low:g} to {high:g}"
        raise UserError(f"{path} {found}: scores must lie in [0, 1]")
    if values.shape == (FRAME, FRAME):
        return values, False
    return cv2.resize(values, (FRAME, FRAME), interpolation=cv2.INTER_CUBIC).clip(0, 1), True
