"""The contour boxes of one 8-bit map at many levels, with as little tracing as possible.

Most levels of an activation map hold one region with no hole. One pass over the map proves that for all
levels at once, and such a level's box is just the extent of its foreground. OpenCV traces the others,
cropped and stacked, many levels to a call.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

STACK_PIXELS = 2**21  # enough to hide the cost of a call, few enough to stay in the cache
FEW_LEVELS = 8  # up to here, tracing is cheaper than the proof


class Contours(NamedTuple):
    """All contours of some levels. A level with none has one entry, a box of zeros."""

    levels: np.ndarray  # [B]
    boxes: np.ndarray  # [B, 4]: x0, y0, x1, y1
    largest: np.ndarray  # the index of each level's contour of largest area


def contour_boxes(image: np.ndarray, levels: np.ndarray) -> Iterator[Contours]:
    """The contours of `image > level` for the ascending, distinct `levels`, a few levels at a time."""
    extents = _extents(image, levels)
    plain = extents[:, 2] == 0
    if len(levels) > FEW_LEVELS:
        plain |= _single_contour(image)[levels]
    last_pixel = (image.shape[1] - 1, image.shape[0] - 1) * 2
    if plain.any():
        yield Contours(levels[plain], np.minimum(extents[plain], last_pixel), np.arange(plain.sum()))
    levels, extents = levels[~plain], extents[~plain]
    # glibc keeps up to twice its largest freed block. One oversized buffer makes that room for OpenCV's copy
    # of a stack too; otherwise the pages of both are returned, and faulted in again, after every search.
    scratch = np.empty(2 * max(STACK_PIXELS, image.size), np.uint8)
    while len(levels):
        x0, y0, x1, y1 = extents[0].tolist()  # the lowest level's foreground holds that of all the others
        count = max(1, STACK_PIXELS // ((x1 - x0) * (y1 - y0 + 1)))
        found = _trace(image[y0:y1, x0:x1], levels[:count], scratch)
        yield found._replace(boxes=np.minimum(found.boxes + np.array([x0, y0, x0, y0]), last_pixel))
        levels, extents = levels[count:], extents[count:]


def _extents(image: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The box [L, 4] around each level's foreground, ending one past it; zeros where there is none."""
    extents = np.empty((len(levels), 4), np.int64)
    for axis in (0, 1):
        peaks = image.max(axis)
        extents[:, axis] = np.maximum.accumulate(peaks).searchsorted(levels, "right") % len(peaks)
        extents[:, axis + 2] = len(peaks) - np.maximum.accumulate(peaks[::-1]).searchsorted(levels, "right")
    return extents


def _single_contour(image: np.ndarray) -> np.ndarray:
    """Bool [256]: levels that are sure to have no more than one contour.

    The foreground is connected if each of its pixels has a foreground neighbour nearer to the peak. It
    has no hole if each background pixel has a background neighbour, or the edge, further from the peak.
    """
    y, x = divmod(int(image.argmax()), image.shape[1])
    inner_x, outer_x = (side.T for side in _neighbours(image.T, x))
    inner_y, outer_y = _neighbours(image, y)
    inner = np.maximum(np.maximum(inner_x, inner_y), _neighbours(inner_x, y)[0])
    inner[y, x] = 255
    return ~(_levels_between(inner, image) | _levels_between(image, np.minimum(outer_x, outer_y)))


def _neighbours(image: np.ndarray, centre: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's neighbour one row nearer to row `centre`, and one row further; 0 where it has none."""
    inner, outer = np.zeros_like(image), np.zeros_like(image)
    inner[:centre], inner[centre + 1 :] = image[1 : centre + 1], image[centre:-1]
    outer[1 : centre + 1], outer[centre + 1 : -1] = image[:centre], image[centre + 2 :]
    outer[centre] = image[centre + 1] if centre + 1 < len(image) else 0
    return inner, outer


def _levels_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Bool [256]: the levels t with low <= t < high at some pixel."""
    at = np.flatnonzero(low < high)
    return (np.bincount(low.take(at), minlength=256) - np.bincount(high.take(at), minlength=256)).cumsum() > 0


def _trace(image: np.ndarray, levels: np.ndarray, scratch: np.ndarray) -> Contours:
    """One search over all `levels`, stacked with a blank row between them. Boxes are unclipped."""
    height, width = image.shape
    stack = scratch[: len(levels) * (height + 1) * width].reshape(len(levels), -1)
    np.greater(image.ravel(), levels.astype(np.uint8)[:, None], out=stack[:, :-width].view(bool))
    stack[:, -width:] = 0
    contours, _ = cv2.findContours(stack.reshape(-1, width), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    lengths = np.fromiter(map(len, contours), np.int64, len(contours))
    lasts = lengths.cumsum() - 1
    starts = lasts + 1 - lengths
    points = b"".join(contours)  # type: ignore[arg-type]  # faster than np.concatenate on many small arrays
    x, y = np.frombuffer(points, np.int32).reshape(-1, 2).T.copy()
    layer = y[starts] // (height + 1)
    top = layer * (height + 1)
    low, high = np.minimum.reduceat, np.maximum.reduceat
    boxes = np.stack(
        [low(x, starts), low(y, starts) - top, high(x, starts) + 1, high(y, starts) + 1 - top], 1
    )

    # Twice the area by the shoelace formula. Holes run the other way round: they are negative, and never win.
    terms = np.empty(len(x), np.int64)
    terms[:-1] = (x[:-1] + x[1:]) * (y[:-1] - y[1:])
    terms[lasts] = (x[lasts] + x[starts]) * (y[lasts] - y[starts])
    areas = np.add.reduceat(terms, starts)
    order = np.lexsort((x[starts], y[starts], areas, layer))  # of equal areas, the later start wins
    return Contours(levels[layer], boxes, order[np.bincount(layer).cumsum() - 1])
