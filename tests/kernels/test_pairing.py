"""The pairing losses against the paper's equations in float64."""

import functools
import math
import random

import pytest
import torch

from benchmarks import baselines
from ccl_kernels import pair_cross_entropy, pair_entropy, pairing_torch, pairing_triton, tiles

CLASSES = 70  # shared by most tests, since a GPU compiles the kernels for each number of classes


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture(params=["cross_entropy", "entropy"])
def losses(request, backend):
    """The fused loss and its oracle, both as functions of (u, v, labels)."""
    if request.param == "entropy":
        return (
            lambda u, v, _: pair_entropy(u, v, backend=backend),
            lambda u, v, _: baselines.entropy(baselines.pairs(u, v)),
        )
    return (
        functools.partial(pair_cross_entropy, backend=backend),
        lambda u, v, labels: baselines.cross_entropy(baselines.pairs(u, v), labels),
    )


@pytest.fixture
def check(losses):
    return lambda *inputs, **options: baselines.assert_matches(*losses, inputs, **options)


@pytest.fixture
def draw(device):
    generator = torch.Generator().manual_seed(0)

    def draw(n, m, classes=CLASSES, scale=2.0):
        u, v = (scale * torch.randn(n + m, classes, generator=generator)).to(device).split([n, m])
        return u.clone(), v.clone(), torch.randint(classes, (n,), generator=generator).to(device)

    return draw


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (5, 1), (3, 35), (7, 3, 2)], ids=str)
def test_shapes(check, draw, shape):
    check(*draw(*shape))


def test_21000_classes(check, draw, device, monkeypatch):
    if device.type == "cpu":  # the interpreter's time goes by the number of tiles
        wide, deep = {"TILE": 256, "DEPTH": 16}, {"TILE": 16, "DEPTH": 4096}
        monkeypatch.setattr(pairing_triton, "tiling", lambda outputs, _: wide if outputs > 1000 else deep)
    check(*draw(2, 1, 21_000))


def test_zero_logits_give_log_classes(losses, check, draw):
    u, v, labels = draw(3, 2, scale=0)
    assert losses[0](u, v, labels).item() == pytest.approx(math.log(CLASSES))
    check(u, v, labels, atol=1e-6)


@pytest.mark.parametrize("scale", [30, 1e4])
def test_opposed_peaks_underflow_the_product_but_not_the_loss(check, draw, scale):
    u, v, labels = draw(3, 4)
    peaks = torch.linspace(-scale, scale, CLASSES, device=u.device) * (2 if scale < 100 else 1)
    u, v = u + peaks, v - peaks  # they cancel, so each pair's softmax stays spread out
    assert not baselines.product_cross_entropy(u, v, labels).isfinite()
    check(u, v, labels)


def test_large_logits_that_agree(check, draw):
    u, v, labels = draw(3, 4)
    check(u + 1e4, v - 1e4, labels)


@pytest.mark.parametrize("gap", [50, 60])
def test_either_side_of_the_sharp_bound(check, draw, gap):
    u, v, labels = draw(3, 4, scale=0.1)
    u[:, 0] += gap
    v[:, 1] += gap
    check(u, v, labels, grad_rtol=1e-3)  # the entropy's gradient is what is left of terms 500 times larger


def test_chunks_with_sharp_and_ordinary_tiles(check, draw, monkeypatch):
    monkeypatch.setattr(pairing_torch, "WORKSPACE", 1)
    monkeypatch.setattr(pairing_triton, "WORKSPACE", 1)
    u, v, labels = draw(34, 131)
    u[33, 0] += 200
    v[[1, 130], 1] += 200
    check(u, v, labels)


@pytest.mark.parametrize("dtypes", ["bfloat16 bfloat16", "float16 float16", "float32 bfloat16"])
def test_half_precision(losses, check, draw, dtypes):
    *logits, labels = draw(3, 4)
    u, v = (x.to(getattr(torch, name)) for x, name in zip(logits, dtypes.split(), strict=True))
    assert losses[0](u, v, labels).dtype == torch.float32
    check(u, v, labels)


def test_strided_inputs_and_upstream_gradient(check, draw):
    u, v, labels = draw(6, 4)
    check(u[::2], v.T.contiguous().T, labels.int()[::2], upstream=-2.5)


def test_masked_class_is_as_if_absent(losses, draw):
    u, v, labels = draw(3, 4)
    labels = labels.clamp(max=CLASSES - 2)
    mask = torch.zeros_like(u[0])
    mask[-1] = -math.inf
    fused, oracle = losses
    baselines.assert_matches(
        lambda u, v: fused(u + mask, v, labels), lambda u, v: oracle(u[:, :-1], v[:, :-1], labels), (u, v)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_is_not_hidden(losses, draw):
    u, v, labels = draw(2, 2)
    v[1, 3] = math.nan
    assert all(x.isnan().any() for x in baselines.value_and_grads(losses[0], (u, v, labels)))


@pytest.mark.parametrize("seed", range(5))
def test_random_problems(check, draw, seed):
    choice = random.Random(seed)
    u, v, labels = draw(choice.randint(1, 9), choice.randint(1, 9), choice.choice([2, CLASSES]), scale=1)
    for row in (*u, *v):
        row.mul_(10 ** choice.uniform(-1, 3.4))
    check(u, v, labels, atol=2e-6, upstream=choice.uniform(-3, 3))


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize(
    ("losses", "pieces", "size"),
    [
        ("cross_entropy", 2, 0),
        ("cross_entropy", 2, 1),
        ("cross_entropy", 2, 2),
        ("cross_entropy", 3, 0),
        ("entropy", 3, 0),
    ],
    indirect=["losses"],
)
def test_tilings_of_larger_batches(check, draw, monkeypatch, pieces, size):
    settings = tiles.TILINGS[pieces][size][1]
    monkeypatch.setitem(tiles.TILINGS, pieces, ((0, settings),))
    if pieces == 2:
        monkeypatch.setattr(pairing_triton, "TWO_PIECES_FROM", 1)
    u, v, labels = draw(settings["TILE"] + 1, settings["TILE"] + 2)
    u[-1, 0] += 100
    v[-1, 1] += 100
    # The interpreter truncates the pieces where a GPU rounds them.
    check(u, v, labels, grad_rtol=2e-5 if u.is_cuda else 5e-5)


@pytest.mark.parametrize("label", [-1, CLASSES, 2**32])
def test_label_out_of_range(draw, label):
    u, v, labels = draw(2, 2)
    labels[1] = label
    assert pair_cross_entropy(u, v, labels, backend="triton").isnan()
    with pytest.raises(ValueError, match=f"between 0 and {CLASSES - 1}, but one is {label}"):
        pair_cross_entropy(u, v, labels, backend="torch")


def test_bad_inputs_are_named(draw):
    u, v, labels = draw(3, 4)
    for inputs, message in [
        ((u[0], v, labels), "foreground_logits must be a matrix"),
        ((u, v[:0], labels), "background_logits must be a matrix that is not empty"),
        ((u, v[:, 1:], labels), "background_logits has 69 columns"),
        ((u.long(), v, labels), "foreground_logits must be float16"),
        ((u, v.to("meta"), labels), "background_logits is on meta"),
        ((u, v, labels[1:]), r"labels must have shape \[3\]"),
        ((u, v, labels.float()), "labels must be integers"),
        ((u.double(), v, labels), "use backend='torch' for float64"),
    ]:
        with pytest.raises(ValueError, match=message):
            pair_cross_entropy(*inputs, backend="triton")


@pytest.mark.gpu
def test_every_background_of_a_large_data_set_fits(draw, device):
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    u, v, labels = draw(256, 256, 1000)
    copies = 5000
    backgrounds = v.repeat(copies, 1)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    value, u_grad, v_grad = baselines.value_and_grads(pair_cross_entropy, (u, backgrounds, labels))
    assert torch.cuda.max_memory_allocated() - held < 2.5 * backgrounds.nbytes
    exact = baselines.value_and_grads(baselines.product_cross_entropy, (u.double(), v.double(), labels))
    for result, expected in zip((value, u_grad, v_grad[-256:] * copies), exact, strict=True):
        assert (result - expected).norm() < 2e-5 * expected.norm()
