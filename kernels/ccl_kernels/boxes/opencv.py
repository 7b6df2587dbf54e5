"""The CPU path: OpenCV and NumPy, one map to a thread."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cv2
import numpy as np
import torch
from torch import Tensor

from ccl_kernels.boxes.level_sets import contour_boxes


def score_maps(maps: Tensor, height: int, width: int, cubic: bool, dtype: torch.dtype) -> Tensor:
    """Float maps [N, h, w] resized and scaled: float32 in [0, 1], or uint8 in [0, 255]."""
    sources = _array(maps.float())
    result = torch.zeros((len(maps), height, width), dtype=dtype, device="cpu")
    out = result.numpy()
    interpolation = cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR

    @np.errstate(over="ignore", invalid="ignore")
    def fill(i: int) -> None:
        if not 0 < np.ptp(sources[i]) < np.inf:
            return
        scores = cv2.resize(sources[i], (width, height), interpolation=interpolation)
        scores -= scores.min()
        if 0 < (span := scores.max()) < np.inf:
            scores /= span
            out[i] = scores * 255 if dtype == torch.uint8 else scores

    _for_each(fill, len(maps))
    return result


def boxes_at(images: Tensor, levels: Tensor) -> Tensor:
    """The box [N, 4] of the largest contour of each uint8 image at its own level, int32 [N]."""
    pixels, own_levels = _array(images), levels.tolist()
    out = np.zeros((len(images), 4), np.int64)

    def fill(i: int) -> None:
        mask = (pixels[i] > own_levels[i]).view(np.uint8)
        # A contour inside another is never the largest.
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        if contours:
            x, y, width, height = cv2.boundingRect(max(contours, key=cv2.contourArea))
            out[i] = x, y, min(x + width, mask.shape[1] - 1), min(y + height, mask.shape[0] - 1)

    _for_each(fill, len(images))
    return torch.from_numpy(out)


def best_iou(images: Tensor, true_boxes: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The best IoU [N, 256] of the largest contour and of any contour; 0 where not `wanted`."""
    pixels, truths, columns = _array(images), _array(true_boxes), _array(wanted)
    of_largest, of_any = np.zeros(wanted.shape), np.zeros(wanted.shape)

    def fill(i: int) -> None:
        truth = truths[i][(truths[i] != -1).any(1)]
        if len(truth):
            of_largest[i, columns[i]], of_any[i, columns[i]] = _score(
                pixels[i], truth, np.flatnonzero(columns[i])
            )

    _for_each(fill, len(images))
    return torch.from_numpy(of_largest), torch.from_numpy(of_any)


def _score(image: np.ndarray, truth: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """One map's IoUs [2, L]. A level has the foreground of the highest pixel value not above it."""
    present = cv2.calcHist([image], [0], None, [256], [0, 256]).ravel() > 0
    levels = np.maximum.accumulate(np.arange(256) * present)[levels]
    scores = np.zeros((2, 256))
    for found in contour_boxes(image, np.unique(levels)):
        iou = _best_iou(found.boxes, truth)
        scores[0, found.levels[found.largest]] = iou[found.largest]
        np.maximum.at(scores[1], found.levels, iou)
    return scores[:, levels]


def _best_iou(boxes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each of `boxes` [B, 4], its best inclusive IoU with `truth` [K, 4]."""
    ours, theirs = boxes.T[:, None, :], truth.T[:, :, None]
    overlap = np.maximum(np.minimum(ours[2:], theirs[2:]) - np.maximum(ours[:2], theirs[:2]) + 1, 0).prod(0)
    both = (ours[2:] - ours[:2] + 1).prod(0) + (theirs[2:] - theirs[:2] + 1).prod(0)
    return (overlap / np.maximum(both - overlap, 1)).max(0)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().contiguous().numpy()


def _for_each(work: Callable[[int], None], count: int) -> None:
    threads = min(torch.get_num_threads(), count)
    with _serial_opencv():
        if threads <= 1:
            list(map(work, range(count)))
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(work, range(count)))


@contextmanager
def _serial_opencv() -> Iterator[None]:
    """OpenCV's own pool would ignore PyTorch's thread count, and spin on every core between our calls."""
    threads = cv2.getNumThreads()
    if threads == 1:  # perhaps by a call in another thread, which will then restore it
        yield
        return
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)
