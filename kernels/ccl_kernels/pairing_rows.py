"""The pairing kernels that give one program to each row of logits: the first launch and the last.

`labels` and `counts`, the number of foregrounds in each class, are None for the entropy.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ccl_kernels.tiles import span, store_split

# Sharp pairs are taken this many partners and classes at a time. The first divides every tile size.
_PARTNERS = tl.constexpr(16)
_SHARP_BLOCK = tl.constexpr(32)


@triton.jit
def shift(logits, peak):
    """a = logits - peak. It is cut off where exp(a) is 0 already, so that -inf leaves a · exp(a) at 0."""
    shifted = (logits - peak).to(tl.float32) if logits.dtype == tl.float64 else logits.to(tl.float32) - peak
    return tl.where(shifted < -128.0, -128.0, shifted)


@triton.jit
def _load_logits(row, c, CLASSES: tl.constexpr):
    return tl.load(row + c, c < CLASSES, other=float("-inf")).to(tl.float32)


@triton.jit(do_not_specialize=["n"])
def exponentials_kernel(
    u, v, labels, counts, peaks, exps, moments, n,
    CLASSES: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row's peak and exp(a), with a ⊙ exp(a) for the entropy. Counts the row's label."""
    index = tl.program_id(0).to(tl.int64)
    row = tl.where(index < n, u + index * CLASSES, v + (index - n) * CLASSES)
    highest = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        highest = tl.maximum(highest, _load_logits(row, start + tl.arange(0, BLOCK), CLASSES))
    peak = tl.max(highest)
    tl.store(peaks + index, peak)
    for start in range(0, WIDTH, BLOCK):
        c = start + tl.arange(0, BLOCK)
        shifted = shift(_load_logits(row, c, CLASSES), peak)
        offsets = index * (PIECES * WIDTH) + c
        store_split(exps + offsets, tl.exp(shifted), c < WIDTH, WIDTH, PIECES)
        if moments is not None:
            store_split(moments + offsets, shifted * tl.exp(shifted), c < WIDTH, WIDTH, PIECES)
    if labels is not None:
        label = tl.load(labels + index, index < n, other=-1)
        tl.atomic_add(counts + label, 1, (label >= 0) & (label < CLASSES), sem="relaxed")


@triton.jit(do_not_specialize=["n", "m", "tile", "across"])
def finish_kernel(
    u, v, labels, counts, peaks, sharp, partials, grads, scale, n, m, tile, across,
    CLASSES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Complete a row's gradient, and add the terms that the products leave out: labels and sharp tiles."""
    index = tl.program_id(0).to(tl.int64)
    is_foreground, down = index < n, tl.cdiv(n, tile).to(tl.int64)
    # `sharp` has a flag for each tile of pairs, [across, down]: this row's are one line or one column of it.
    if is_foreground:
        row, others, partners = u + index * CLASSES, v, m
        flags, flag_stride = sharp + index // tile, down
    else:
        row, others, partners = v + (index - n) * CLASSES, u, n
        flags, flag_stride = sharp + (index - n) // tile * down, tl.cast(1, tl.int64)
    peak = tl.load(peaks + index)
    total = -_finish_row(row, peak, labels, counts, grads, index, scale, n, m, CLASSES, BLOCK)

    if _any_flag(flags, flag_stride, tl.cdiv(partners, tile)):
        for start in span(0, partners, _PARTNERS):
            if tl.load(flags + start // tile * flag_stride) != 0:
                inside = start + tl.arange(0, _PARTNERS) < partners
                j = tl.minimum(start + tl.arange(0, _PARTNERS), partners - 1).to(tl.int64)
                values = _sharp_pairs(
                    row, others + j * CLASSES, inside, grads, index, scale, labels is None, CLASSES
                )
                if is_foreground:  # both rows of a pair come here, and one of them counts it
                    if labels is not None:
                        values -= peak.to(tl.float64) + tl.load(peaks + n + j).to(tl.float64)
                    total += tl.sum(tl.where(inside, values, 0.0))
    tl.store(partials + down * across + index, total * scale)


@triton.jit
def _finish_row(
    row, peak, labels, counts, grads, index, scale, n, m, CLASSES: tl.constexpr, BLOCK: tl.constexpr
):
    """Multiply the row's products by exp(a) and take off the one-hot targets. Returns Σ_pairs a[label]."""
    at_labels = tl.zeros((BLOCK,), tl.float64)
    if labels is not None:
        label = tl.load(labels + index, index < n, other=0)
        poison = tl.where((label < 0) | (label >= CLASSES), float("nan"), 0.0)
    for start in range(0, CLASSES, BLOCK):
        c = start + tl.arange(0, BLOCK)
        logits = _load_logits(row, c, CLASSES)
        if labels is not None:
            own_label = tl.where(c == label, m, 0)
            targets = (
                tl.where(index < n, own_label, tl.load(counts + c, c < CLASSES, other=0)).to(tl.float32)
                + poison
            )
            shifted = tl.where(targets == 0, peak, logits).to(tl.float64) - peak.to(tl.float64)
            at_labels += targets.to(tl.float64) * shifted
        if grads is not None:
            pointers = grads + index * CLASSES + c
            grad = tl.load(pointers, c < CLASSES, other=0.0) * tl.exp(shift(logits, peak))
            tl.store(pointers, (-grad if labels is None else grad - targets) * scale, c < CLASSES)
    return tl.sum(at_labels)


@triton.jit
def _any_flag(flags, stride, count):
    found = tl.zeros((128,), tl.int32)
    for start in span(0, count, 128):
        k = start + tl.arange(0, 128)
        found |= tl.load(flags + k * stride, k < count, other=0).to(tl.int32)
    return tl.max(found) != 0


@triton.jit
def _pair_logits(row, others, start, CLASSES: tl.constexpr):
    """u_i + v_j in float64: at 1e4, float32 would round the sum by 5e-4."""
    c = start + tl.arange(0, _SHARP_BLOCK)[None, :]
    return _load_logits(row, c, CLASSES).to(tl.float64) + _load_logits(others[:, None], c, CLASSES).to(
        tl.float64
    )


@triton.jit
def _sharp_pairs(row, others, inside, grads, index, scale, ENTROPY: tl.constexpr, CLASSES: tl.constexpr):
    """The entropy, or logsumexp, of `row` plus each of `others`. Adds its gradient to the row's."""
    peak = tl.full((_PARTNERS, 1), float("-inf"), tl.float64)
    for start in range(0, CLASSES, _SHARP_BLOCK):
        peak = tl.maximum(peak, tl.max(_pair_logits(row, others, start, CLASSES), 1, keep_dims=True))
    sums, mean = tl.zeros((_PARTNERS,), tl.float32), tl.zeros((_PARTNERS,), tl.float32)
    for start in range(0, CLASSES, _SHARP_BLOCK):
        shifted = shift(_pair_logits(row, others, start, CLASSES), peak)
        sums += tl.sum(tl.exp(shifted), 1)
        if ENTROPY:
            mean += tl.sum(shifted * tl.exp(shifted), 1)
    mean /= sums

    if grads is not None:
        tl.debug_barrier()  # other threads of this program wrote the row last
        weight = tl.where(inside, scale / sums, 0.0)[:, None]
        for start in range(0, CLASSES, _SHARP_BLOCK):
            shifted = shift(_pair_logits(row, others, start, CLASSES), peak)
            grad = tl.exp(shifted) * weight
            if ENTROPY:
                grad *= mean[:, None] - shifted
            c = start + tl.arange(0, _SHARP_BLOCK)
            pointers = grads + index * CLASSES + c
            tl.store(pointers, tl.load(pointers, c < CLASSES) + tl.sum(grad, 0), c < CLASSES)
    if ENTROPY:
        values = (tl.log(sums) - mean).to(tl.float64)
    else:
        values = tl.reshape(peak, (_PARTNERS,)) + tl.log(sums).to(tl.float64)
    return values
