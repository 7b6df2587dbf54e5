"""The protocol as its definition reads: one OpenCV contour search per threshold.

This is the oracle of the box tests and the baseline of the box benchmark. It shares no code with the ops.
"""

from collections.abc import Iterable

import cv2
import numpy as np

INTERPOLATIONS = {"bicubic": cv2.INTER_CUBIC, "bilinear": cv2.INTER_LINEAR}


def score_map(cam: np.ndarray, size: tuple[int, int], interpolation: str = "bicubic") -> np.ndarray:
    """A finite, non-constant `cam` [h, w], resized to `size` (H, W) and scaled to [0, 1]."""
    scores = cv2.resize(cam, size[::-1], interpolation=INTERPOLATIONS[interpolation])
    return (scores - scores.min()) / (scores.max() - scores.min())


def levels_at(image: np.ndarray, thresholds: Iterable[float]) -> list[int]:
    """The 8-bit levels that `thresholds` stand for in a uint8 `image`."""
    peak = int(image.max())
    return [int(threshold * peak) for threshold in thresholds]


def contour_boxes(image: np.ndarray, level: int) -> tuple[np.ndarray, int]:
    """The boxes [B, 4] of all contours of `image > level`, and which of them has the largest area."""
    _, mask = cv2.threshold(image, level, 255, cv2.THRESH_BINARY)
    contours, _ = cv2.findContours(mask, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return np.zeros((1, 4), np.int64), 0
    last_y, last_x = image.shape[0] - 1, image.shape[1] - 1
    boxes = [(x, y, min(x + w, last_x), min(y + h, last_y)) for x, y, w, h in map(cv2.boundingRect, contours)]
    areas = [cv2.contourArea(contour) for contour in contours]
    return np.array(boxes), areas.index(max(areas))


def pairwise_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """IoU [B, K] of `boxes` [B, 4] with `others` [K, 4], counting both end pixels."""
    ax0, ay0, ax1, ay1 = boxes.T[:, :, None]
    bx0, by0, bx1, by1 = others.T[:, None, :]
    across = np.maximum(np.minimum(ax1, bx1) - np.maximum(ax0, bx0) + 1, 0)
    down = np.maximum(np.minimum(ay1, by1) - np.maximum(ay0, by0) + 1, 0)
    total = (ax1 - ax0 + 1) * (ay1 - ay0 + 1) + (bx1 - bx0 + 1) * (by1 - by0 + 1)
    return across * down / (total - across * down)


def best_iou(image: np.ndarray, true_boxes: np.ndarray, levels: Iterable[int]) -> np.ndarray:
    """The best IoU with `true_boxes` [K, 4] at each level: [2, L], of the largest contour and of any."""
    found = [contour_boxes(image, level) for level in levels]
    iou = pairwise_iou(np.concatenate([boxes for boxes, _ in found]), true_boxes).max(1, initial=0)
    starts = np.cumsum([0] + [len(boxes) for boxes, _ in found[:-1]])
    return np.stack([iou[starts + [largest for _, largest in found]], np.maximum.reduceat(iou, starts)])
