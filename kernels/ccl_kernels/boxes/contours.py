"""The Triton path of `cam_boxes` and `best_iou`: a walk along pixel edges from every seed.

A walk leaves its seed eastwards, with the region on its right: foreground for an outer border,
background for a hole. It ends on reaching a corner that is not after the seed in raster order. If that
corner is the seed, the walk was a contour, and no other seed finds the same one.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ccl_kernels.boxes.seeds import count_seeds, find_seeds, read_seed

WALK = {"LANES": 128, "STEPS": 16}
OPTIONS = {"num_warps": 4}
WALKERS = 2**19  # lanes in a launch: enough to fill a large GPU, few enough that each takes many seeds
PIXELS_PER_SEED = 1024  # at one level of a typical map; more lanes than seeds would idle
CHUNK_PIXELS = 2**25  # bounds the scratch memory, and keeps offsets within 32 bits
COORDINATE_MASK = tl.constexpr(0xFFF)


def boxes_at(images: Tensor, levels: Tensor) -> Tensor:
    """The box [N, 4] of the largest contour of each uint8 image at its own level, int32 [N]."""
    return _trace(images, levels, 1, None, None)[:, 0] & COORDINATE_MASK.value


def best_iou(images: Tensor, true_boxes: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The best IoU [N, 256] of the largest contour and of any contour; 0 where not `wanted`."""
    count, level_count = wanted.shape
    true_boxes = true_boxes.contiguous()
    of_any = images.new_zeros(wanted.shape, dtype=torch.float64)
    of_largest = torch.empty_like(of_any)
    largest = _trace(images, images.new_zeros(count, dtype=torch.int32), level_count, true_boxes, of_any)
    _finish_kernel[(count,)](
        largest, true_boxes, wanted.contiguous(), of_largest, of_any, true_boxes.shape[1], level_count
    )
    return of_largest, of_any


def _trace(
    images: Tensor, first_levels: Tensor, level_count: int, true_boxes: Tensor | None, of_any: Tensor | None
) -> Tensor:
    """Each level's largest contour, as keys [N, levels, 4]. Raises `of_any`, if given, to the best IoU."""
    _, height, width = images.shape
    largest = images.new_zeros((len(images), level_count, 4), dtype=torch.int64)
    for chunk in _chunks(images):
        seeds = find_seeds(images[chunk].contiguous(), first_levels[chunk], level_count)
        count, _, pitch = seeds.framed.shape
        lanes = min(WALKERS // count, height * width * level_count // PIXELS_PER_SEED)
        _walk_kernel[(max(1, lanes // WALK["LANES"]), count)](
            *seeds,
            images.new_zeros(count, dtype=torch.int32),
            first_levels[chunk],
            largest[chunk],
            None if true_boxes is None else true_boxes[chunk],
            None if of_any is None else of_any[chunk].view(torch.int64),
            0 if true_boxes is None else true_boxes.shape[1],
            level_count,
            height,
            width,
            pitch.bit_length() - 1,
            **WALK,
            **OPTIONS,
        )
        del seeds  # so that the next chunk reuses the memory
    return largest


def _chunks(images: Tensor) -> Iterator[slice]:
    count, height, width = images.shape
    # A power of two keeps the slices aligned, and so on one compiled kernel. A grid's axis ends at 65,535.
    size = min(CHUNK_PIXELS // triton.next_power_of_2((height + 2) * (width + 2)), 2**15)
    return (slice(start, start + size) for start in range(0, count, size))


@triton.jit
def _best_iou(x0, y0, x1, y1, true_boxes, box_count):  # type: ignore[no-untyped-def]
    """The best inclusive IoU with a map's true boxes. A row of -1 overlaps nothing, so it needs no case."""
    best = tl.zeros(x0.shape, tl.float64)
    k = 0
    while k < box_count:
        true_x0, true_y0 = tl.load(true_boxes + 4 * k), tl.load(true_boxes + 4 * k + 1)
        true_x1, true_y1 = tl.load(true_boxes + 4 * k + 2), tl.load(true_boxes + 4 * k + 3)
        across = tl.maximum(tl.minimum(x1, true_x1) - tl.maximum(x0, true_x0) + 1, 0)
        down = tl.maximum(tl.minimum(y1, true_y1) - tl.maximum(y0, true_y0) + 1, 0)
        both = (x1 - x0 + 1) * (y1 - y0 + 1) + (true_x1 - true_x0 + 1) * (true_y1 - true_y0 + 1)
        union = tl.maximum(both - across * down, 1)
        best = tl.maximum(best, (across * down).to(tl.float64) / union.to(tl.float64))
        k += 1
    return best


@triton.jit
def _turn(framed, corner, ahead, right, level, hole, pitch, walking):  # type: ignore[no-untyped-def]
    """Whether to turn left, and whether right, at `corner`. Directions are offsets in `framed`."""
    ahead_left = corner + ((ahead - right + pitch + 1) >> 1)
    left_in = (tl.load(framed + ahead_left, walking, 0).to(tl.int32) > level) ^ hole
    right_in = (tl.load(framed + (ahead_left + right), walking, 0).to(tl.int32) > level) ^ hole
    # Foreground connects across a diagonal and background does not.
    to_left = left_in & (right_in | ~hole)
    return to_left, ~(to_left | right_in)


@triton.jit
def _keep_largest(keys, double_area, start, x0, y0, x1, y1, mask):  # type: ignore[no-untyped-def]
    """Area, then the later start, picks the winner; each coordinate rides in the low bits of its own key."""
    rank = (double_area.to(tl.int64) << 36) | (start.to(tl.int64) << 12)
    tl.atomic_max(keys, rank | x0, mask, sem="relaxed")
    tl.atomic_max(keys + 1, rank | y0, mask, sem="relaxed")
    tl.atomic_max(keys + 2, rank | x1, mask, sem="relaxed")
    tl.atomic_max(keys + 3, rank | y1, mask, sem="relaxed")


@triton.jit(do_not_specialize=["box_count", "level_count", "height", "width", "shift"])
def _walk_kernel(  # type: ignore[no-untyped-def]
    framed,
    entries,
    totals,
    taken,  # [N]: how many seeds have been handed out
    first_levels,
    largest,
    true_boxes,
    of_any,  # float64 seen as int64, which keeps the order of non-negative numbers
    box_count,
    level_count,
    height,
    width,
    shift,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
):
    """Most walks end at once and a few are long, so every STEPS steps the idle lanes take new seeds."""
    n = tl.program_id(1)
    pitch = 1 << shift
    framed += n * (height + 2) * pitch
    entries += n * height * width
    total = tl.load(totals + n)
    first_slot = n * level_count - tl.load(first_levels + n)

    zeros = tl.zeros((LANES,), tl.int32)
    start, level, corner, ahead, right = zeros, zeros, zeros, zeros, zeros
    min_x, max_x, last, double_area = zeros, zeros, zeros, zeros
    hole, walking, exhausted = zeros != 0, zeros != 0, zeros != 0
    while tl.min(exhausted.to(tl.int32)) == 0:
        index = tl.atomic_add(taken + n + zeros, 1, ~(walking | exhausted), sem="relaxed")
        exhausted |= ~walking & (index >= count_seeds(total))
        fresh = ~(walking | exhausted)
        seed_corner, seed_level = read_seed(entries, total, index, fresh)
        start, level = tl.where(fresh, seed_corner, start), tl.where(fresh, seed_level, level)
        hole = tl.load(framed + start + pitch + 1).to(tl.int32) <= level
        corner, last = tl.where(fresh, start + 1, corner), tl.where(fresh, start, last)
        ahead, right = tl.where(fresh, 1, ahead), tl.where(fresh, pitch, right)
        min_x, max_x = tl.where(fresh, pitch, min_x), tl.where(fresh, 0, max_x)
        double_area = tl.where(fresh, -2, double_area)
        walking |= fresh

        for _ in range(STEPS):
            x = corner & (pitch - 1)
            min_x, max_x, last = tl.minimum(min_x, x), tl.maximum(max_x, x), tl.maximum(last, corner)
            to_left, to_right = _turn(framed, corner, ahead, right, level, hole, pitch, walking)
            ahead, right = (
                tl.where(to_left, -right, tl.where(to_right, right, ahead)),
                tl.where(to_left, ahead, tl.where(to_right, -ahead, right)),
            )
            # OpenCV's polygon joins pixel centres. By Pick's theorem its area is that inside the edges
            # (the sum of x dy), less 1, less half for each change of pixel: each corner but a right turn.
            step = tl.where(walking, ahead, 0)
            double_area += 2 * x * ((step + 1) >> shift) - (walking & ~to_right).to(tl.int32)
            corner += step
            walking &= corner > start

        closed = ~(walking | exhausted) & (corner == start)
        margin = hole.to(tl.int32)  # a hole's contour runs through the foreground around it
        x0, y0 = min_x - margin, (start >> shift) - margin
        x1, y1 = tl.minimum(max_x + margin, width - 1), tl.minimum((last >> shift) + margin, height - 1)
        slot = first_slot + level
        _keep_largest(largest + 4 * slot, double_area, start, x0, y0, x1, y1, closed & ~hole)
        if of_any is not None:
            iou = _best_iou(x0, y0, x1, y1, true_boxes + n * box_count * 4, box_count)
            tl.atomic_max(of_any + slot, iou.to(tl.int64, bitcast=True), closed, sem="relaxed")


@triton.jit(do_not_specialize=["box_count"])
def _finish_kernel(largest, true_boxes, wanted, of_largest, of_any, box_count, LEVELS: tl.constexpr):  # type: ignore[no-untyped-def]
    n = tl.program_id(0).to(tl.int64)
    slot = n * LEVELS + tl.arange(0, LEVELS)
    keys = largest + 4 * slot
    x0, y0 = tl.load(keys) & COORDINATE_MASK, tl.load(keys + 1) & COORDINATE_MASK
    x1, y1 = tl.load(keys + 2) & COORDINATE_MASK, tl.load(keys + 3) & COORDINATE_MASK
    iou = _best_iou(x0, y0, x1, y1, true_boxes + n * box_count * 4, box_count)
    keep = tl.load(wanted + slot)
    tl.store(of_largest + slot, tl.where(keep, iou, 0.0))
    # A level with no contour still has its box of zeros, which no walk has scored.
    tl.store(of_any + slot, tl.where(keep, tl.maximum(iou, tl.load(of_any + slot)), 0.0))
