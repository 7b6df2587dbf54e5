"""Building blocks of losses on cosine matrices: unit vectors in, tiles of cosines, and the way back.

Unit vectors are split into two float16 pieces. Those hold 22 bits, where bfloat16's would hold 16: a loss
that takes the sign of a cosine, or thresholds it, gets a different gradient from the smallest error.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ccl_kernels.loss_op import MIN_NORM
from ccl_kernels.tiles import empty_split, product, store_split

UNIT_PIECES = tl.constexpr(2)
# Stored unit vectors have this length, which keeps their second piece clear of float16's subnormals.
LENGTH = tl.constexpr(2.0**14)
_MIN_NORM = tl.constexpr(MIN_NORM)


def empty_units(like: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Room for `count` unit vectors as wide as `like`, and for the inverses of their norms."""
    units = empty_split(like, count, UNIT_PIECES.value, like.shape[1], torch.float16)
    return units, like.new_empty(count, dtype=torch.float32)


@triton.jit
def store_unit(
    vector, present, units, inverses, index, D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Normalise `vector` into row `index` of `units` and `inverses`. Unless `present`, it counts as zero."""
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, D, BLOCK):
        k = start + tl.arange(0, BLOCK)
        x = tl.load(vector + k, (k < D) & present, other=0.0).to(tl.float32)
        squares += x * x
    norm = tl.sqrt(tl.sum(squares))
    inverse = tl.where(
        norm < _MIN_NORM, 0.0, 1 / tl.maximum(norm, _MIN_NORM, propagate_nan=tl.PropagateNan.ALL)
    )
    tl.store(inverses + index, inverse)
    for start in range(0, WIDTH, BLOCK):
        k = start + tl.arange(0, BLOCK)
        x = tl.load(vector + k, (k < D) & present, other=0.0).to(tl.float32)
        store_split(
            units + index * (UNIT_PIECES * WIDTH) + k, x * (inverse * LENGTH), k < WIDTH, WIDTH, UNIT_PIECES
        )


@triton.jit
def cosines(a, b, row, column, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """One tile of cos(a_i, b_j), for split matrices of unit vectors. It is 0 beyond their heights."""
    zeros = tl.zeros((TILE, TILE), tl.float32)
    return product(zeros, a, b, row, column, "A Bt", UNIT_PIECES, UNIT_PIECES, DEPTH) * (1 / LENGTH / LENGTH)


@triton.jit
def _load_unit_and_grad(unit, grad, k, D: tl.constexpr, WIDTH: tl.constexpr):
    high, low = tl.load(unit + k, k < D, other=0.0), tl.load(unit + WIDTH + k, k < D, other=0.0)
    return (high.to(tl.float32) + low.to(tl.float32)) * (1 / LENGTH), tl.load(grad + k, k < D, other=0.0)


@triton.jit
def unit_backward_kernel(
    units, inverses, grads, scale, D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Turn each row g = Σ_j (∂loss/∂cos_ij) units_j of `grads` into the gradient of x_i, times `scale`.

    That is the part of g across the unit vector x̂: (g - (g · x̂) x̂) / |x|.
    """
    index = tl.program_id(0).to(tl.int64)
    unit, grad = units + index * (UNIT_PIECES * WIDTH), grads + index * D
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, D, BLOCK):
        x, g = _load_unit_and_grad(unit, grad, start + tl.arange(0, BLOCK), D, WIDTH)
        products += x * g
    along = tl.sum(products)
    factor = tl.load(inverses + index) * (scale / LENGTH)
    for start in range(0, D, BLOCK):
        k = start + tl.arange(0, BLOCK)
        x, g = _load_unit_and_grad(unit, grad, k, D, WIDTH)
        tl.store(grad + k, (g - along * x) * factor, k < D)
