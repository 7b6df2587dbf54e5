"""The decoupled loss in Triton: two launches for the value, and two more for the gradient.

The unit vectors of F, B and P are stacked in that order. Only the signs of the errors reach memory:
[F; B] against P in `class_signs`, and B against F in `pair_signs`. One float16 piece holds a sign exactly.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ccl_kernels.cosine import UNIT_PIECES, cosines, empty_units, store_unit, unit_backward_kernel
from ccl_kernels.loss_op import LossAndGrad, empty_grad
from ccl_kernels.tiles import blocks, cells, empty_split, locate, padded, product, row_block, rows_of, tiling


def decouple_triton(
    foreground: Tensor, background: Tensor, prototypes: Tensor, labels: Tensor, with_grad: bool
) -> LossAndGrad:
    (n, d), classes = foreground.shape, prototypes.shape[0]
    vectors, width, block = 2 * n + classes, padded(d), row_block(d)
    units, inverses = empty_units(foreground, vectors)
    _normalise_kernel[(vectors,)](foreground, background, prototypes, units, inverses, n, d, width, block)

    class_signs = empty_split(units, 2 * n, 1, classes, torch.float16)
    pair_signs = empty_split(units, n, 1, n, torch.float16)
    signs = (class_signs, pair_signs, n, classes, padded(n), padded(classes))
    settings = tiling(n * (2 * classes + n), UNIT_PIECES.value)
    tile = settings["TILE"]
    tiles = blocks(2 * n, tile) * blocks(padded(classes), tile) + blocks(n, tile) * blocks(padded(n), tile)
    partials = inverses.new_empty(tiles)
    _errors_kernel[(tiles,)](units, labels, partials, *signs, width, **settings)

    grad = empty_grad(foreground, background, prototypes, with_grad=with_grad)
    if with_grad:
        settings = tiling(vectors * d, UNIT_PIECES.value)
        tile = settings["TILE"]
        tiles = (2 * blocks(n, tile) + blocks(classes, tile)) * blocks(d, tile)
        _unit_grad_kernel[(tiles,)](units, grad, *signs, d, width, **settings)
        unit_backward_kernel[(vectors,)](units, inverses, grad, 1 / n, d, width, block)
    return partials.sum(), grad


@triton.jit(do_not_specialize=["n"])
def _normalise_kernel(
    foreground, background, prototypes, units, inverses, n,
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    # Three calls, since under autocast the inputs differ in dtype.
    if index < n:
        store_unit(foreground + index * D, True, units, inverses, index, D, WIDTH, BLOCK)
    elif index < 2 * n:
        store_unit(background + (index - n) * D, True, units, inverses, index, D, WIDTH, BLOCK)
    else:
        store_unit(prototypes + (index - 2 * n) * D, True, units, inverses, index, D, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["n", "classes"])
def _errors_kernel(
    units, labels, partials, class_signs, pair_signs, n, classes, padded_n, padded_classes,
    WIDTH: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of cosines less their targets: its share of the loss, and its signs."""
    index = tl.program_id(0)
    class_tiles = tl.cdiv(2 * n, TILE) * tl.cdiv(padded_classes, TILE)
    if index < class_tiles:
        signs, first, height, other_first, others, width = (
            class_signs,
            0,
            2 * n,
            2 * n,
            classes,
            padded_classes,
        )
        weight = 1.0 / n
    else:
        signs, first, height, other_first, others, width = pair_signs, n, n, 0, n, padded_n
        weight = 1.0 / n / n
        index -= class_tiles
    row, column = locate(index, height, width, TILE)
    a, b = (
        rows_of(units, first, height, WIDTH, UNIT_PIECES),
        rows_of(units, other_first, others, WIDTH, UNIT_PIECES),
    )
    errors = cosines(a, b, row, column, TILE, DEPTH)

    vector = first + row + tl.arange(0, TILE)
    label = tl.load(labels + vector, vector < n, other=0)
    target = tl.where(vector < n, label.to(tl.int32) - column, -1)
    errors -= (target[:, None] == tl.arange(0, TILE)[None, :]).to(tl.float32)
    errors += tl.where((label < 0) | (label >= classes), float("nan"), 0.0)[:, None]

    tl.store(partials + tl.program_id(0), tl.sum(tl.sum(tl.abs(errors), 1)) * weight)
    pointers, mask = cells((signs, height, width), row, column, TILE, TILE, 1)
    tl.store(pointers, tl.where(errors > 0, 1.0, tl.where(errors < 0, -1.0, errors)).to(tl.float16), mask)


@triton.jit(do_not_specialize=["n", "classes"])
def _unit_grad_kernel(
    units, grad, class_signs, pair_signs, n, classes, padded_n, padded_classes,
    D: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of the unit vectors' gradient, times N: each adds up the others, weighted by the signs."""
    index = tl.program_id(0)
    batch_tiles = tl.cdiv(n, TILE) * tl.cdiv(D, TILE)
    first = tl.minimum(index // batch_tiles, 2) * n  # the first row of F, B or P
    height = tl.where(first < 2 * n, n, classes)
    row, column = locate(index - first // n * batch_tiles, height, D, TILE)

    total = tl.zeros((TILE, TILE), tl.float32)
    if first == 2 * n:
        signs, others = (class_signs, 2 * n, padded_classes), (units, 2 * n, WIDTH)
        total = product(total, signs, others, row, column, "At B", 1, UNIT_PIECES, DEPTH)
    else:
        signs, others = (pair_signs, n, padded_n), rows_of(units, n - first, n, WIDTH, UNIT_PIECES)
        if first == 0:
            total = product(total, signs, others, row, column, "At B", 1, UNIT_PIECES, DEPTH)
        else:
            total = product(total, signs, others, row, column, "A B", 1, UNIT_PIECES, DEPTH)
        signs = rows_of(class_signs, first, n, padded_classes, 1)
        others = rows_of(units, 2 * n, classes, WIDTH, UNIT_PIECES)
        total = product(total * (1.0 / n), signs, others, row, column, "A B", 1, UNIT_PIECES, DEPTH)
    pointers, mask = cells(rows_of(grad, first, height, D, 1), row, column, TILE, TILE, 1)
    tl.store(pointers, total, mask)
