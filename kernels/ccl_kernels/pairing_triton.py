"""The pairing losses in Triton: the launches, and the kernels that multiply matrices.

Arrays with a row per image hold the foregrounds, then the backgrounds. The weights 1/S exist for one chunk of
backgrounds at a time. `moments`, a ⊙ exp(a), and `mean_weights`, -μ/S, are None except for the entropy.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ccl_kernels.loss_op import LossAndGrad, empty_grad
from ccl_kernels.pairing_rows import exponentials_kernel, finish_kernel, shift
from ccl_kernels.pairing_torch import SHARP
from ccl_kernels.tiles import (
    blocks,
    cells,
    empty_split,
    locate,
    padded,
    product,
    row_block,
    rows_of,
    store_split,
    tiling,
)

# The most pairs in a chunk, unless the foregrounds' logits are larger anyway.
WORKSPACE = 2**24
# Two bfloat16 pieces leave an error of 4e-6 in a probability. That will do for the cross-entropy once it is
# averaged over this many partners, and never for the entropy, which multiplies it by the logits.
TWO_PIECES_FROM = 256

_SHARP = tl.constexpr(SHARP)


def pairing_triton(u: Tensor, v: Tensor, labels: Tensor | None, with_grad: bool) -> LossAndGrad:
    """Mean cross-entropy over all pairs, or mean entropy if there are no labels."""
    if u.dtype != v.dtype:
        u, v = u.float(), v.float()
    (n, classes), m = u.shape, v.shape[0]
    entropy, width, block, scale = labels is None, padded(classes), row_block(classes), 1 / (n * m)
    pieces = 3 if entropy or min(n, m) < TWO_PIECES_FROM else 2

    peaks = u.new_empty(n + m, dtype=torch.float32)
    exps = empty_split(u, n + m, pieces, classes, torch.bfloat16)
    moments = torch.empty_like(exps) if entropy else None
    counts = None if entropy else u.new_zeros(classes, dtype=torch.int32)
    exponentials_kernel[(n + m,)](
        u, v, labels, counts, peaks, exps, moments, n, classes, width, pieces, block
    )

    chunk = min(m, 128 * blocks(max(WORKSPACE, n * classes) // n, 128))
    weights = empty_split(u, n, pieces, chunk, torch.bfloat16)
    mean_weights = torch.empty_like(weights) if entropy else None
    matrices = (exps, moments, weights, mean_weights)
    pair_settings, grad_settings = tiling(n * chunk, pieces), tiling((n + chunk) * classes, pieces)
    tile, grad_tile = pair_settings["TILE"], grad_settings["TILE"]
    down, across = blocks(n, tile), blocks(padded(m), tile)
    sharp = u.new_empty((across, down), dtype=torch.int8)
    # A value for each tile, then for each row. In float64, since large logits cancel between them.
    partials = u.new_empty(down * across + n + m, dtype=torch.float64)
    grad = empty_grad(u, v, with_grad=with_grad)
    for start in range(0, m, chunk):
        size = min(chunk, m - start)
        shape = (n, start, size, padded(size))
        tiles = down * blocks(padded(size), tile)
        _pairs_kernel[(tiles,)](*matrices, sharp, partials, scale, *shape, width, pieces, **pair_settings)
        if with_grad:
            tiles = (blocks(n, grad_tile) + blocks(size, grad_tile)) * blocks(classes, grad_tile)
            _products_kernel[(tiles,)](
                *matrices, u, v, peaks, grad, *shape, classes, width, pieces, **grad_settings
            )

    outputs, sizes = (partials, grad if with_grad else None), (n, m, tile, across, classes, block)
    finish_kernel[(n + m,)](u, v, labels, counts, peaks, sharp, *outputs, scale, *sizes, maxnreg=128)
    return partials.sum().float(), grad


@triton.jit(do_not_specialize=["n", "start", "size"])
def _pairs_kernel(
    exps, moments, weights, mean_weights, sharp, partials, scale, n, start, size, padded_size, width,
    PIECES: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of S: its share of the loss and its weights. A sharp tile is left to `finish_kernel`."""
    row, column = locate(tl.program_id(0), n, padded_size, TILE)
    zeros = tl.zeros((TILE, TILE), tl.float32)
    u_exps, v_exps = (exps, n, width), rows_of(exps, n + start, size, width, PIECES)
    sums = product(zeros, u_exps, v_exps, row, column, "A Bt", PIECES, PIECES, DEPTH)

    inside = (tl.arange(0, TILE) < n - row)[:, None] & (tl.arange(0, TILE) < size - column)[None, :]
    sums = tl.where(inside, sums, 1.0)
    is_sharp = tl.min(tl.min(sums, 1)) < _SHARP
    sums = tl.where(is_sharp, 1.0, sums)
    total = tl.sum(tl.sum(tl.log(sums), 1))
    weight = tl.where(is_sharp, 0.0, 1 / sums)
    _store_tile((weights, n, padded_size), weight, row, column, TILE, PIECES)
    if moments is not None:
        v_moments = rows_of(moments, n + start, size, width, PIECES)
        means = product(zeros, (moments, n, width), v_exps, row, column, "A Bt", PIECES, PIECES, DEPTH)
        means = product(means, u_exps, v_moments, row, column, "A Bt", PIECES, PIECES, DEPTH) * weight
        total -= tl.sum(tl.sum(means, 1))
        _store_tile((mean_weights, n, padded_size), -means * weight, row, column, TILE, PIECES)

    index = ((start + column) // TILE).to(tl.int64) * tl.cdiv(n, TILE) + row // TILE
    tl.store(sharp + index, is_sharp.to(tl.int8))
    tl.store(partials + index, total.to(tl.float64) * scale)


@triton.jit
def _store_tile(matrix, values, row, column, TILE: tl.constexpr, PIECES: tl.constexpr):
    pointers, mask = cells(matrix, row, column, TILE, TILE, PIECES)
    store_split(pointers, values, mask, matrix[2], PIECES)


@triton.jit(do_not_specialize=["n", "start", "size"])
def _products_kernel(
    exps, moments, weights, mean_weights, u, v, peaks, grad, n, start, size, padded_size,
    CLASSES: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of the gradient before its factor exp(a), for the foregrounds or the chunk's backgrounds."""
    index = tl.program_id(0)
    u_tiles = tl.cdiv(n, TILE) * tl.cdiv(CLASSES, TILE)
    if index < u_tiles:
        _side_products(
            exps, moments, weights, mean_weights, (u, n, CLASSES), peaks, grad, index, n, padded_size,
            0, n + start, size, start > 0, "A B", WIDTH, PIECES, TILE, DEPTH,
        )  # fmt: skip
    else:
        _side_products(
            exps, moments, weights, mean_weights, rows_of(v, start, size, CLASSES, 1), peaks, grad,
            index - u_tiles, n, padded_size, n + start, 0, n, False, "At B", WIDTH, PIECES, TILE, DEPTH,
        )  # fmt: skip


@triton.jit
def _side_products(
    exps, moments, weights, mean_weights, logits, peaks, grad, index, n, padded_size,
    first, other_first, others, accumulate,
    FORM: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Σ_j exp(b_j) / S_ij, with a factor a_i + b_j - μ_ij in each term for the entropy."""
    _, height, classes = logits
    row, column = locate(index, height, classes, TILE)
    weight, other_exps = (weights, n, padded_size), rows_of(exps, other_first, others, WIDTH, PIECES)
    total = product(
        tl.zeros((TILE, TILE), tl.float32), weight, other_exps, row, column, FORM, PIECES, PIECES, DEPTH
    )
    if moments is not None:
        rows = row + tl.arange(0, TILE)
        peak = tl.load(peaks + first + rows, rows < height, other=0.0)
        logit_cells, inside = cells(logits, row, column, TILE, TILE, 1)
        total *= shift(tl.load(logit_cells, inside, other=0.0), peak[:, None])
        other_moments = rows_of(moments, other_first, others, WIDTH, PIECES)
        total = product(total, weight, other_moments, row, column, FORM, PIECES, PIECES, DEPTH)
        total = product(
            total, (mean_weights, n, padded_size), other_exps, row, column, FORM, PIECES, PIECES, DEPTH
        )
    pointers, mask = cells(rows_of(grad, first, height, classes, 1), row, column, TILE, TILE, 1)
    if accumulate:
        tl.atomic_add(pointers, total, mask, sem="relaxed")  # never contended; a load could spill
    else:
        tl.store(pointers, total, mask)
