"""L_sim in Triton: two launches for the value, and two more for the gradient.

The unit vectors of all first albums are stacked above those of all others, for features and importances alike.
Padding becomes a zero vector, so nothing after the first launch needs a mask. Only Mimp - Mfeat reaches memory.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ccl_kernels.cosine import LENGTH, UNIT_PIECES, cosines, empty_units, store_unit, unit_backward_kernel
from ccl_kernels.loss_op import LossAndGrad, empty_grad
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


def similarity_triton(
    beta: Tensor, beta_other: Tensor, x: Tensor, x_other: Tensor,
    mask: Tensor, mask_other: Tensor, delta: float, with_grad: bool,
) -> LossAndGrad:  # fmt: skip
    (pairs, t, d), u, events = x.shape, x_other.shape[1], beta.shape[1]
    photos, row = pairs * (t + u), (events, padded(events), row_block(events))
    looks, look_inverses = empty_units(x[0], photos)
    units, inverses = empty_units(beta, photos)
    _normalise_kernel[(photos,)](
        x, x_other, beta, beta_other, mask, mask_other, looks, look_inverses, units, inverses, pairs * t,
        d, padded(d), row_block(d), *row,
    )  # fmt: skip

    settings = tiling(0, UNIT_PIECES.value)  # the smallest tile: there are many pairs, each of few photos
    tile, sizes = settings["TILE"], (pairs, t, u, padded(u))
    errors = empty_split(units, pairs * t, UNIT_PIECES.value, u, torch.float16)
    partials = inverses.new_empty(pairs, blocks(t, tile) * blocks(padded(u), tile))
    _errors_kernel[(partials.numel(),)](
        looks, units, errors, partials, delta, *sizes, padded(d), padded(events), **settings
    )
    norms = torch.linalg.vector_norm(partials, dim=1)

    grad = empty_grad(beta, beta_other, with_grad=with_grad)
    if with_grad:
        tiles = pairs * (blocks(t, tile) + blocks(u, tile)) * blocks(events, tile)
        _unit_grad_kernel[(tiles,)](units, errors, norms, grad, *sizes, events, padded(events), **settings)
        unit_backward_kernel[(photos,)](units, inverses, grad, 1 / pairs, *row)
    return norms.mean(), grad


@triton.jit(do_not_specialize=["firsts"])
def _normalise_kernel(
    x, x_other, beta, beta_other, mask, mask_other, looks, look_inverses, units, inverses, firsts,
    D: tl.constexpr, D_WIDTH: tl.constexpr, D_BLOCK: tl.constexpr,
    E: tl.constexpr, E_WIDTH: tl.constexpr, E_BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    # Two branches, since the sides may differ in dtype.
    if index < firsts:
        present = tl.load(mask + index)
        store_unit(x + index * D, present, looks, look_inverses, index, D, D_WIDTH, D_BLOCK)
        store_unit(beta + index * E, present, units, inverses, index, E, E_WIDTH, E_BLOCK)
    else:
        own = index - firsts
        present = tl.load(mask_other + own)
        store_unit(x_other + own * D, present, looks, look_inverses, index, D, D_WIDTH, D_BLOCK)
        store_unit(beta_other + own * E, present, units, inverses, index, E, E_WIDTH, E_BLOCK)


@triton.jit
def _albums(units, pair, pairs, t, u, WIDTH: tl.constexpr):
    """The unit vectors of a pair's two albums."""
    first = rows_of(units, pair * t, t, WIDTH, UNIT_PIECES)
    return first, rows_of(units, pairs * t + pair * u, u, WIDTH, UNIT_PIECES)


@triton.jit(do_not_specialize=["pairs", "t", "u"])
def _errors_kernel(
    looks, units, errors, partials, delta, pairs, t, u, padded_u,
    D_WIDTH: tl.constexpr, E_WIDTH: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of one pair's Mimp - Mfeat, and its norm."""
    per_pair = tl.cdiv(t, TILE) * tl.cdiv(padded_u, TILE)
    pair = tl.program_id(0) // per_pair
    row, column = locate(tl.program_id(0) % per_pair, t, padded_u, TILE)
    difference = tl.zeros((TILE, TILE), tl.float32)
    if column < u:  # the other tiles only pad the split matrix
        a, b = _albums(looks, pair, pairs, t, u, D_WIDTH)
        alike = cosines(a, b, row, column, TILE, DEPTH)
        p, q = _albums(units, pair, pairs, t, u, E_WIDTH)
        difference = cosines(p, q, row, column, TILE, DEPTH) - tl.where(alike <= delta, 0.0, alike)
    tl.store(partials + tl.program_id(0), tl.sqrt(tl.sum(tl.sum(difference * difference, 1))))
    pointers, mask = cells(
        rows_of(errors, pair * t, t, padded_u, UNIT_PIECES), row, column, TILE, TILE, UNIT_PIECES
    )
    store_split(pointers, difference * LENGTH, mask, padded_u, UNIT_PIECES)


@triton.jit(do_not_specialize=["pairs", "t", "u"])
def _unit_grad_kernel(
    units, errors, norms, grad, pairs, t, u, padded_u,
    E: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of the unit vectors' gradient: each adds up the other album's, weighted by errors / ‖errors‖."""
    first_tiles = tl.cdiv(t, TILE) * tl.cdiv(E, TILE)
    per_pair = first_tiles + tl.cdiv(u, TILE) * tl.cdiv(E, TILE)
    pair, index = tl.program_id(0) // per_pair, tl.program_id(0) % per_pair
    weights = rows_of(errors, pair * t, t, padded_u, UNIT_PIECES)
    a, b = _albums(units, pair, pairs, t, u, WIDTH)

    total = tl.zeros((TILE, TILE), tl.float32)
    if index < first_tiles:
        first, height = pair * t, t
        row, column = locate(index, t, E, TILE)
        total = product(total, weights, b, row, column, "A B", UNIT_PIECES, UNIT_PIECES, DEPTH)
    else:
        first, height = pairs * t + pair * u, u
        row, column = locate(index - first_tiles, u, E, TILE)
        total = product(total, weights, a, row, column, "At B", UNIT_PIECES, UNIT_PIECES, DEPTH)
    norm = tl.load(norms + pair)
    pointers, mask = cells(rows_of(grad, first, height, E, 1), row, column, TILE, TILE, 1)
    tl.store(pointers, total / (tl.where(norm == 0, 1.0, norm) * LENGTH), mask)
