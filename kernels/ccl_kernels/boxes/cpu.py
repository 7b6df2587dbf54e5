"""The CPU path: OpenCV on each map's distinct levels, one map to a thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
from torch import Tensor


def score_maps(maps: Tensor, height: int, width: int, cubic: bool, dtype: torch.dtype) -> Tensor:
    sources = maps.float().cpu().contiguous().numpy()
    result = torch.zeros((len(maps), height, width), dtype=dtype)
    out = result.numpy()
    interpolation = cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR

    def fill(i: int) -> None:
        if not 0 < float(sources[i].max()) - float(sources[i].min()) < np.inf:
            return
        scores = cv2.resize(sources[i], (width, height), interpolation=interpolation)
        with np.errstate(over="ignore", invalid="ignore"):
            scores -= scores.min()
        if 0 < (span := scores.max()) < np.inf:
            scores /= span
            out[i] = scores * 255 if dtype == torch.uint8 else scores

    _for_each(fill, len(maps))
    return result


def cam_boxes(images: Tensor, thresholds: Tensor) -> Tensor:
    pixels, fractions = images.cpu().contiguous().numpy(), thresholds.tolist()
    out = np.zeros((len(images), 4), np.int64)

    def fill(i: int) -> None:
        level = np.trunc(fractions[i] * int(pixels[i].max()))
        if level < pixels[i].max():
            boxes, _, largest = _contour_boxes(pixels[i], np.array([int(max(level, -1))]))
            out[i] = boxes[largest[0]]

    _for_each(fill, len(images))
    return torch.from_numpy(out)


def best_iou(images: Tensor, true_boxes: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    pixels, truths, wanted = (t.cpu().contiguous().numpy() for t in (images, true_boxes, levels))
    of_largest, of_any = np.zeros(wanted.shape), np.zeros(wanted.shape)

    def fill(i: int) -> None:
        truth = truths[i][(truths[i] != -1).any(1)]
        columns = np.flatnonzero(wanted[i])
        if not len(truth) or not len(columns):
            return
        present = np.bincount(pixels[i].ravel(), minlength=256) > 0
        _, first, inverse = np.unique(present.cumsum()[columns], return_index=True, return_inverse=True)
        boxes, starts, largest = _contour_boxes(pixels[i], columns[first])
        iou = _iou(boxes, truth)
        of_largest[i, columns] = iou[largest][inverse]
        of_any[i, columns] = np.maximum.reduceat(iou, starts)[inverse]

    _for_each(fill, len(images))
    return torch.from_numpy(of_largest), torch.from_numpy(of_any)


def _contour_boxes(image: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, list[int], list[int]]:
    rects: list = []
    starts, largest = [], []
    for level in levels.tolist():
        mask = cv2.threshold(image, level, 1, cv2.THRESH_BINARY)[1]
        contours = cv2.findContours(mask, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)[0]
        areas = list(map(cv2.contourArea, contours)) or [0.0]
        starts.append(len(rects))
        largest.append(len(rects) + areas.index(max(areas)))
        rects += map(cv2.boundingRect, contours) if contours else [(0, 0, 0, 0)]
    boxes = np.array(rects)
    boxes[:, 2:] = np.minimum(boxes[:, :2] + boxes[:, 2:], (image.shape[1] - 1, image.shape[0] - 1))
    return boxes, starts, largest


def _iou(boxes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    a, b = boxes[:, None], truth[None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + 1).clip(0).prod(-1)
    union = (a[..., 2:] - a[..., :2] + 1).prod(-1) + (b[..., 2:] - b[..., :2] + 1).prod(-1) - shared
    return (shared / union.clip(1)).max(1)


def _for_each(work: Callable[[int], None], count: int) -> None:
    threads = min(torch.get_num_threads(), count)
    if threads <= 1:
        for i in range(count):
            work(i)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(count)))
