"""Tiled matrix products that run on the tensor cores and keep float32's accuracy.

TF32 would keep 11 bits. So a float32 matrix is stored as two or three 16-bit pieces that add up to it, and a
product adds up the products of the pieces. A *split matrix* is the tuple (pointer, height, width) over an
array [height, pieces, width], whose width is padded with zeros so that every load is aligned.
"""

# Triton reads annotations as kernel signatures, so the arguments that are tensors have none.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_GROUP = tl.constexpr(8)


def _settings(tile: int, depth: int, warps: int, stages: int) -> dict[str, int]:
    # Without `maxnreg`, ptxas spills a few registers wherever that lets one more program be resident.
    return {"TILE": tile, "DEPTH": depth, "num_warps": warps, "num_stages": stages, "maxnreg": 255}


# Launch settings by number of pieces, each with the number of outputs from which it is used.
# All keep within the 99 KB of shared memory of the smallest Ampere and Ada cards.
TILINGS = {
    2: (
        (96 * 128**2, _settings(128, 32, 8, 3)),
        (32 * 64**2, _settings(64, 64, 4, 3)),
        (0, _settings(32, 64, 4, 4)),
    ),
    3: ((32 * 64**2, _settings(64, 32, 4, 4)), (0, _settings(32, 64, 4, 4))),
}


def blocks(length: int, block: int) -> int:
    return -(-length // block)


def padded(width: int) -> int:
    return 64 * blocks(width, 64)


def empty_split(like: Tensor, height: int, pieces: int, width: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((height, pieces, padded(width)), dtype=dtype)


def tiling(outputs: int, pieces: int) -> dict[str, int]:
    """Launch settings for a product with that many output values."""
    return next(settings for least, settings in TILINGS[pieces] if outputs >= least)


def row_block(width: int) -> int:
    """How many values a program that walks along one row takes at a time."""
    return 256 if width <= 256 else 1024


def _interpreted_span(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    while start < stop:
        yield start
        start += int(step)


# `range` up to a run-time bound, which Triton 3.6's interpreter cannot take. `while` would not be pipelined.
span = _interpreted_span if _INTERPRETED else tl.range


@triton.jit
def locate(index, height, width, TILE: tl.constexpr):
    """The first row and column of tile `index`. Neighbours form a square, which shares its operands in L2."""
    per_group = _GROUP * tl.cdiv(width, TILE)
    first = index // per_group * _GROUP
    rows = tl.minimum(tl.cdiv(height, TILE) - first, _GROUP)
    return (first + index % per_group % rows) * TILE, index % per_group // rows * TILE


@triton.jit
def rows_of(pointer, first, height, width, PIECES: tl.constexpr):
    """The split matrix that starts at row `first` of an array."""
    return pointer + tl.cast(first, tl.int64) * (PIECES * width), height, width


@triton.jit
def cells(matrix, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PIECES: tl.constexpr):
    """Pointers to a tile's first piece, and which of them are inside the matrix."""
    return _offset(matrix, row, column, tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], PIECES)


@triton.jit
def _offset(matrix, row, column, rows, columns, PIECES: tl.constexpr):
    pointer, height, width = matrix
    corner = pointer + (tl.cast(row, tl.int64) * (PIECES * width) + column)
    return corner + (rows * (PIECES * width) + columns), (rows < height - row) & (columns < width - column)


@triton.jit
def store_split(pointers, values, mask, width, PIECES: tl.constexpr):
    for index in tl.static_range(PIECES):
        piece = values.to(pointers.dtype.element_ty)
        tl.store(pointers + index * width, piece, mask)
        values -= piece.to(tl.float32)


@triton.jit
def _load_pieces(
    matrix, row, column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PIECES: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """A tile of `matrix` or of its transpose. Triton may not pipeline a load under `tl.trans`."""
    if TRANSPOSED:
        rows, columns = tl.arange(0, COLUMNS)[None, :], tl.arange(0, ROWS)[:, None]
        pointers, mask = _offset(matrix, column, row, rows, columns, PIECES)
    else:
        pointers, mask = cells(matrix, row, column, ROWS, COLUMNS, PIECES)
    pieces = ()
    for index in tl.static_range(PIECES):
        piece = tl.load(pointers + index * matrix[2], mask, other=0.0)
        if _INTERPRETED:
            piece = piece.to(tl.float32)  # the interpreter has no bfloat16 arithmetic
        pieces += (piece,)  # type: ignore[assignment]
    return pieces


@triton.jit
def product(
    total, a, b, row, column,
    FORM: tl.constexpr, A_PIECES: tl.constexpr, B_PIECES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`total` plus a tile of the product FORM: "A B", "A Bt" or "At B". Needs A_PIECES <= B_PIECES."""
    TILE: tl.constexpr = total.shape[0]
    depth = b[2] if FORM == "A Bt" else b[1]
    for k in span(0, depth, DEPTH):
        left = _load_pieces(a, row, k, TILE, DEPTH, A_PIECES, FORM == "At B")
        right = _load_pieces(b, k, column, DEPTH, TILE, B_PIECES, FORM == "A Bt")
        # Tensor cores round their accumulator towards zero. Over thousands of steps that is a bias of 1e-4,
        # so each step starts afresh and takes its smallest terms first.
        step = tl.zeros_like(total)
        for order in tl.static_range(B_PIECES - 1, -1, -1):
            for i in tl.static_range(A_PIECES):
                if i <= order:
                    step = tl.dot(left[i], right[order - i], step)
        total += step
    return total
