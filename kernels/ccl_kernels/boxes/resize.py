"""The Triton path of `score_maps`.

One kernel runs twice: first to find each resized map's extremes, then to write it scaled. Resizing
again costs less than storing the floats and reading them back.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = {"ROWS": 32, "COLUMNS": 32}
# Without this the compiler may fuse different multiply-adds in the two passes, and the maximum would miss 1.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


def score_maps(maps: Tensor, height: int, width: int, cubic: bool, dtype: torch.dtype) -> Tensor:
    """Float maps [N, h, w] resized and scaled: float32 in [0, 1], or uint8 in [0, 255]."""
    maps = maps.float().contiguous()
    out = maps.new_empty((len(maps), height, width), dtype=dtype)
    extremes = maps.new_full((len(maps), 2), -torch.inf)
    source_extremes = maps.flatten(1).aminmax(dim=1)
    tiles = triton.cdiv(height, TILE["ROWS"]) * triton.cdiv(width, TILE["COLUMNS"])
    sizes = (*maps.shape[1:], height, width)
    for write in (False, True):
        _resize_kernel[(len(maps) * tiles,)](
            maps, *source_extremes, extremes, out, *sizes, CUBIC=cubic, WRITE=write, **TILE, **OPTIONS
        )
    return out


@triton.jit
def _locate(index, source_size, size, CUBIC: tl.constexpr):  # type: ignore[no-untyped-def]
    """The source pixel at or before the centre of output pixel `index`, and the distance past it."""
    # (index + 1/2) * source_size / size - 1/2 as an exact fraction, plus 1 to keep it positive.
    numerator = (2 * index + 1) * source_size + size
    before = numerator // (2 * size) - 1
    fraction = (numerator % (2 * size)).to(tl.float32) / (2 * size)
    if not CUBIC:  # beyond the outermost centres the edge pixel is copied, free of rounding
        fraction = tl.where((before < 0) | (before >= source_size - 1), 0.0, fraction)
    return before, fraction


@triton.jit
def _weight(fraction, TAP: tl.constexpr, CUBIC: tl.constexpr):  # type: ignore[no-untyped-def]
    """The weight of the pixel TAP places after `before`: a triangle, or Keys' cubic with a = -3/4."""
    distance = tl.abs(fraction - TAP)
    if not CUBIC:
        weight = 1 - distance
    elif TAP == 0 or TAP == 1:
        weight = (1.25 * distance - 2.25) * distance * distance + 1
    else:
        weight = -0.75 * (distance - 1) * (distance - 2) * (distance - 2)
    return weight


@triton.jit
def _interpolate(source, y, x, source_height, source_width, height, width, CUBIC: tl.constexpr):  # type: ignore[no-untyped-def]
    """The resized map at rows `y` [R, 1] and columns `x` [1, C]. The source's edge pixels repeat outwards."""
    REACH: tl.constexpr = 2 if CUBIC else 1
    top, down = _locate(y, source_height, height, CUBIC)
    left, across = _locate(x, source_width, width, CUBIC)
    value = tl.zeros((y.shape[0], x.shape[1]), tl.float32)
    for i in tl.static_range(1 - REACH, 1 + REACH):
        row = source + tl.minimum(tl.maximum(top + i, 0), source_height - 1) * source_width
        in_row = tl.zeros(value.shape, tl.float32)
        for j in tl.static_range(1 - REACH, 1 + REACH):
            pixel = tl.load(row + tl.minimum(tl.maximum(left + j, 0), source_width - 1))
            in_row += pixel * _weight(across, j, CUBIC)
        value += in_row * _weight(down, i, CUBIC)
    return value


@triton.jit(do_not_specialize=["source_height", "source_width", "height", "width"])
def _resize_kernel(  # type: ignore[no-untyped-def]
    maps,
    source_min,
    source_max,
    extremes,  # [N, 2]: the maximum of each resized map, and of its negative
    out,
    source_height,
    source_width,
    height,
    width,
    CUBIC: tl.constexpr,
    WRITE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tiles_across = tl.cdiv(width, COLUMNS)
    tiles = tl.cdiv(height, ROWS) * tiles_across
    image, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    y = tile // tiles_across * ROWS + tl.arange(0, ROWS)[:, None]
    x = tile % tiles_across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (y < height) & (x < width)
    source = maps + image * source_height * source_width
    value = _interpolate(source, y, x, source_height, source_width, height, width, CUBIC)
    INF: tl.constexpr = float("inf")
    if WRITE:
        low = -tl.load(extremes + 2 * image + 1)
        span = tl.load(extremes + 2 * image) - low
        source_span = tl.load(source_max + image) - tl.load(source_min + image)
        usable = (source_span > 0) & (source_span < INF) & (span > 0) & (span < INF)
        score = tl.div_rn(tl.where(usable, value - low, 0.0), tl.where(usable, span, 1.0))
        if out.dtype.element_ty == tl.uint8:
            score *= 255
        tl.store(out + image * height * width + y * width + x, score, inside)
    else:
        value = tl.where(value == value, value, INF)  # a maximum would drop NaN
        tl.atomic_max(extremes + 2 * image, tl.max(tl.where(inside, value, -INF)), sem="relaxed")
        tl.atomic_max(extremes + 2 * image + 1, tl.max(tl.where(inside, -value, -INF)), sem="relaxed")
