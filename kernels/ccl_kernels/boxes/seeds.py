"""The places where a contour may start, as a compact list for each map.

A contour's first point in raster order is the top-left corner of some pixel p. At level t that can be
    an outer border, if p is foreground and W, NW, N and NE are not:  max(W, NW, N, NE) <= t < p
    a hole, if p is background and W and N are not:                   p <= t < min(W, N)
Such a pair (p, t) is a seed. At most one of the two ranges is non-empty, so one entry for each pixel
describes all of its seeds, and a list of H * W entries cannot overflow.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
OPTIONS = {"num_warps": 4}


class Seeds(NamedTuple):
    # uint8 [N, H + 2, pitch]: the maps in a frame of zeros. The pitch is a power of two. Corner (x, y) of
    # the pixel grid is named by y * pitch + x, the offset of the pixel to its north-west.
    framed: Tensor
    # int64 [N, H * W]: seeds in all earlier entries << 32 | corner << 8 | lowest level.
    entries: Tensor
    # int64 [N]: seeds << 32 | entries.
    totals: Tensor


def find_seeds(images: Tensor, first_levels: Tensor, level_count: int) -> Seeds:
    """The seeds of contiguous uint8 `images` [N, H, W], at `level_count` levels from `first_levels` [N]."""
    count, height, width = images.shape
    pitch = triton.next_power_of_2(width + 2)
    seeds = Seeds(
        framed=images.new_empty((count, height + 2, pitch)),
        entries=images.new_empty((count, height * width), dtype=torch.int64),
        totals=images.new_zeros(count, dtype=torch.int64),
    )
    grid = (triton.cdiv((height + 2) * pitch, BLOCK), count)
    shift = pitch.bit_length() - 1
    _seed_kernel[grid](images, first_levels, *seeds, level_count, height, width, shift, BLOCK, **OPTIONS)
    return seeds


@triton.jit
def count_seeds(total):  # type: ignore[no-untyped-def]
    """The number of seeds in one of `Seeds.totals`, or before one of `Seeds.entries`."""
    return (total >> 32).to(tl.int32)


@triton.jit
def read_seed(entries, total, index, mask):  # type: ignore[no-untyped-def]
    """The corner and level of seed number `index`, by binary search in one map's list."""
    at = tl.zeros_like(index)
    remaining = total.to(tl.int32)
    while remaining > 1:
        half = remaining // 2
        at += tl.where(count_seeds(tl.load(entries + at + half, mask, 0)) <= index, half, 0)
        remaining -= half
    entry = tl.load(entries + at, mask, 0)
    return (entry >> 8).to(tl.int32) & 0xFFFFFF, (entry & 0xFF).to(tl.int32) + index - count_seeds(entry)


@triton.jit
def _pixel(image, y, x, height, width):  # type: ignore[no-untyped-def]
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(image + y * width + x, inside, 0).to(tl.int32)


@triton.jit(do_not_specialize=["level_count", "height", "width", "shift"])
def _seed_kernel(  # type: ignore[no-untyped-def]
    images, first_levels, framed, entries, totals, level_count, height, width, shift, BLOCK: tl.constexpr
):
    n = tl.program_id(1)
    image = images + n * height * width
    offset = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y, x = (offset >> shift) - 1, (offset & ((1 << shift) - 1)) - 1
    value = _pixel(image, y, x, height, width)
    tl.store(framed + (n * (height + 2) << shift) + offset, value, y <= height)

    west, north = _pixel(image, y, x - 1, height, width), _pixel(image, y - 1, x, height, width)
    diagonal = tl.maximum(
        _pixel(image, y - 1, x - 1, height, width), _pixel(image, y - 1, x + 1, height, width)
    )
    outer = value > west
    low = tl.where(outer, tl.maximum(tl.maximum(west, north), diagonal), value)
    high = tl.where(outer, value, tl.minimum(west, north))
    first_level = tl.load(first_levels + n)
    low, high = tl.maximum(low, first_level), tl.minimum(high, first_level + level_count)

    # One atomic reserves entries and seed numbers together, so the list is sorted by seed number.
    share = tl.where(high > low, ((high - low).to(tl.int64) << 32) + 1, 0)
    before = tl.atomic_add(totals + n, tl.sum(share), sem="relaxed") + tl.cumsum(share, 0) - share
    corner = ((y << shift) + x).to(tl.int64)
    entry = (before >> 32 << 32) | (corner << 8) | low
    tl.store(entries + n * height * width + before.to(tl.int32), entry, high > low)
