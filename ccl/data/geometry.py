"""Windows and boxes. A window is (x0, y0, x1, y1) in shares of the image's width and height."""

import numpy as np

from ccl.data.samples import Sample

WHOLE = np.array([0.0, 0.0, 1.0, 1.0])


def centre_window(crop: int, resize: int) -> np.ndarray:
    """What is left after resizing to `resize` x `resize` and taking the centre `crop` x `crop`."""
    start = round((resize - crop) / 2)
    return np.array([start, start, start + crop, start + crop]) / resize


def boxes_in_view(sample: Sample, window: np.ndarray, size: int, flip: bool = False) -> np.ndarray:
    """The sample's true boxes as [K, 4] integers, once `window` has been resized to `size` x `size`."""
    if not sample.boxes or sample.frame is None:
        return np.zeros((0, 4), np.int64)
    frame = np.tile(sample.frame, 2)
    corner, extent = np.tile(window[:2], 2), np.tile(window[2:] - window[:2], 2)
    boxes = (np.array(sample.boxes) - corner * frame) * size / (extent * frame)
    if flip:
        boxes[:, [0, 2]] = size - boxes[:, [2, 0]]
    if (window == WHOLE).all():  # as wsolevaluation has it, where a listed box may reach `size`
        return boxes.clip(0).astype(np.int64)
    return boxes.round(6).clip(0, size - 1).astype(np.int64)
