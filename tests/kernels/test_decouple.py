"""The decoupled loss against the paper's equation in float64."""

import functools
import math
import random

import pytest
import torch

from benchmarks import baselines
from ccl_kernels import decouple_loss, tiles

WIDTH = 70  # shared by most tests, since a GPU compiles the kernels for each width


@pytest.fixture(params=["torch", "triton"])
def loss(request):
    return functools.partial(decouple_loss, backend=request.param)


@pytest.fixture
def check(loss):
    return lambda *inputs, **options: baselines.assert_matches(
        loss, baselines.decouple_loss, inputs, **options
    )


@pytest.fixture
def draw(device):
    generator = torch.Generator().manual_seed(0)

    def draw(n, classes, d=WIDTH):
        matrices = [torch.randn(rows, d, generator=generator) for rows in (n, n, classes)]
        return [x.to(device) for x in (*matrices, torch.randint(classes, (n,), generator=generator))]

    return draw


@pytest.mark.parametrize("shape", [(1, 2), (35, 3), (3, 67), (2, 3, 1100)], ids=str)
def test_shapes(check, draw, shape):
    check(*draw(*shape))


def test_known_value(loss, device):
    x, y = torch.eye(WIDTH, device=device)[:2]
    foreground, background, prototypes = torch.stack([x, y]), torch.stack([-x, -x]), torch.stack([x, x + y])
    # Foregrounds: 0 + √½ and 0 + (1 - √½). Each background: (1 + 0) / 2 and 1 + √½.
    value = loss(foreground, background, prototypes, torch.tensor([0, 1], device=device))
    assert value.item() == pytest.approx(0.5 + 0.5 + 1 + math.sqrt(0.5))


def test_21000_classes(loss, check, draw, device):
    if device.type == "cpu" and loss.keywords["backend"] == "triton":
        pytest.skip("the interpreter takes minutes over 21,000 prototypes")
    check(*draw(2, 21_000))


@pytest.mark.parametrize("which", range(3), ids=["foreground", "background", "prototype"])
def test_zero_vector_has_cosine_0_and_gradient_0(loss, draw, which):
    inputs = draw(3, 4)
    inputs[which][1] = 0

    def oracle(*inputs):
        *matrices, labels = inputs
        return baselines.decouple_loss(*(x * x.any(1, keepdim=True) for x in matrices), labels)

    baselines.assert_matches(loss, oracle, inputs)


@pytest.mark.parametrize("dtypes", ["bfloat16 bfloat16 float32", "float16 float16 float16"])
def test_half_precision(loss, check, draw, dtypes):
    *matrices, labels = draw(3, 4)
    matrices = [x.to(getattr(torch, name)) for x, name in zip(matrices, dtypes.split(), strict=True)]
    assert loss(*matrices, labels).dtype == torch.float32
    check(*matrices, labels)
    check(*(1e3 * x for x in matrices), labels, upstream=1024)  # their squares overflow float16


def test_strided_inputs_and_upstream_gradient(check, draw):
    foreground, background, prototypes, labels = draw(6, 4)
    check(foreground[::2], background[1::2], prototypes.T.contiguous().T, labels.int()[::2], upstream=-2.5)


@pytest.mark.parametrize("seed", range(5))
def test_random_problems(check, draw, seed):
    choice = random.Random(seed)
    foreground, background, prototypes, labels = draw(choice.randint(1, 9), choice.randint(2, 9))
    for row in (*foreground, *background, *prototypes):
        row.mul_(10 ** choice.uniform(-4, 4))
    check(foreground.relu(), background, prototypes, labels, upstream=choice.uniform(-3, 3))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_is_not_hidden(loss, draw):
    inputs = draw(2, 2)
    inputs[1][1, 3] = math.nan
    assert all(x.isnan().any() for x in baselines.value_and_grads(loss, inputs))


@pytest.mark.parametrize("label", [-1, 3, 2**32])
def test_label_out_of_range(draw, label):
    *matrices, labels = draw(2, 3)
    labels[1] = label
    assert decouple_loss(*matrices, labels, backend="triton").isnan()
    with pytest.raises(ValueError, match=f"between 0 and 2, but one is {label}"):
        decouple_loss(*matrices, labels, backend="torch")


def test_bad_inputs_are_named(draw):
    foreground, background, prototypes, labels = draw(3, 4)
    with pytest.raises(ValueError, match="background has 2 rows but foreground has 3"):
        decouple_loss(foreground, background[1:], prototypes, labels)
    with pytest.raises(ValueError, match="prototypes has 4 columns but foreground has 70"):
        decouple_loss(foreground, background, prototypes.T, labels)


@pytest.mark.parametrize(
    "settings", [settings for _, settings in tiles.TILINGS[2]], ids=lambda s: str(s["TILE"])
)
def test_every_tiling(draw, device, monkeypatch, settings):
    monkeypatch.setitem(tiles.TILINGS, 2, ((0, settings),))
    inputs = draw(1100, 300, 512) if device.type == "cuda" else draw(settings["TILE"] + 1, 3)
    # With an odd number of entries of ±1 no cosine is near 0, where rounding could change its sign.
    inputs[:3] = [x.sign().index_fill_(1, torch.tensor(0, device=x.device), 0) for x in inputs[:3]]
    baselines.assert_matches(
        functools.partial(decouple_loss, backend="triton"), baselines.decouple_loss, inputs
    )
