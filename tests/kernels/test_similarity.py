"""L_sim against the paper's equations in float64."""

import functools
import math
import random

import pytest
import torch

from benchmarks import baselines
from benchmarks.similarity import paper_similarity
from ccl_kernels import similarity_loss

WIDTH, EVENTS = 70, 5  # shared by most tests, since a GPU compiles the kernels for each


@pytest.fixture(params=["torch", "triton"])
def loss(request):
    return functools.partial(similarity_loss, backend=request.param)


@pytest.fixture
def check(loss):
    def check(x, x_other, *betas, delta=0.8, **options):
        fused, oracle = (functools.partial(f, x, x_other, delta=delta) for f in (loss, paper_similarity))
        baselines.assert_matches(fused, oracle, betas, **options)

    return check


@pytest.fixture
def draw(device):
    generator = torch.Generator().manual_seed(0)

    def draw(pairs, t, u, d=WIDTH, events=EVENTS):
        """Photos are noisy copies of three scenes, so that a third of the cosines exceed δ."""
        scenes = torch.randn(3, d, generator=generator)
        looks = [scenes[torch.randint(3, (pairs, n), generator=generator)] for n in (t, u)]
        looks = [x + 0.2 * torch.randn(x.shape, generator=generator) for x in looks]
        betas = [torch.rand(pairs, n, events, generator=generator) ** 3 for n in (t, u)]
        return [x.to(device) for x in (*looks, *betas)]

    return draw


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 16, 16), (1, 35, 2), (1, 2, 67), (2, 3, 2, 1100, 37)], ids=str
)
def test_shapes(check, draw, shape):
    check(*draw(*shape))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 16, 16, 2048, 23), (3, 1201, 300, 512, 14), (70_000, 2, 3)], ids=str)
def test_full_sizes(check, draw, shape):
    check(*draw(*shape))


def test_known_value(loss, device):
    a, b = torch.eye(WIDTH, device=device)[:2]
    p, q = torch.eye(EVENTS, device=device)[:2]
    x, x_other = torch.stack([a, b])[None], torch.stack([3 * a, 4 * a + 3 * b])[None]
    beta, beta_other = torch.stack([p, q])[None], torch.stack([q, q])[None]
    # The features' cosines are [[1, 0.8], [0, 0.6]], and Mimp is [[0, 0], [1, 1]].
    for delta, squares in [(0.9, 1 + 0 + 1 + 1), (0.7, 1 + 0.64 + 1 + 1), (0, 1 + 0.64 + 1 + 0.16)]:
        assert loss(x, x_other, beta, beta_other, delta).item() == pytest.approx(math.sqrt(squares))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_changes_nothing_whatever_it_holds(loss, draw, device):
    x, x_other, *betas = draw(3, 4, 3)
    masks = [torch.tensor(rows, device=device).bool() for rows in (
        [[1, 1, 1, 1], [0, 1, 0, 1], [1, 1, 0, 0]], [[1, 0, 0], [1, 1, 1], [0, 0, 0]]
    )]  # fmt: skip

    def padded(*betas):
        inputs = zip((x, x_other, *betas), masks * 2, strict=True)
        return loss(*(rows + torch.where(mask, 0, math.nan)[..., None] for rows, mask in inputs), 0.8, *masks)

    def one_by_one(*betas):
        inputs = list(zip((x, x_other, *betas), masks * 2, strict=True))
        return sum(paper_similarity(*(rows[p, mask[p]] for rows, mask in inputs), 0.8) for p in (0, 1)) / 3

    baselines.assert_matches(padded, one_by_one, betas)


def test_zero_vectors_have_cosine_0_and_gradient_0(loss, draw):
    x, x_other, beta, beta_other = draw(1, 3, 3)
    x[0, 0], beta[0, 1], beta_other[0, 2] = 0, 0, 0

    def oracle(*betas):
        return paper_similarity(x, x_other, *(rows * rows.any(2, keepdim=True) for rows in betas), 0.8)

    baselines.assert_matches(functools.partial(loss, x, x_other, delta=0.8), oracle, [beta, beta_other])


def test_equal_matrices_have_gradient_0(loss, device):
    x, x_other = torch.eye(WIDTH, device=device)[:4].view(2, 1, 2, WIDTH)
    betas = torch.eye(EVENTS, device=device)[:4].view(2, 1, 2, EVENTS)
    results = baselines.value_and_grads(functools.partial(loss, x, x_other, delta=0.8), betas)
    assert not any(result.any() for result in results)


def test_the_features_get_no_gradient(loss, draw):
    inputs = [x.requires_grad_() for x in draw(1, 2, 2)]
    loss(*inputs, 0.8).backward()
    assert [x.grad is None for x in inputs] == [True, True, False, False]


@pytest.mark.parametrize("dtypes", ["bfloat16 float32 float32 bfloat16", "float16 float16 float16 float16"])
def test_half_precision(loss, check, draw, dtypes):
    x, x_other, *betas = (
        x.to(getattr(torch, name)) for x, name in zip(draw(2, 3, 2), dtypes.split(), strict=True)
    )
    assert loss(x, x_other, *betas, 0.8).dtype == torch.float32
    check(1e3 * x, 1e3 * x_other, *betas, upstream=1024)  # their squares overflow float16


def test_strided_inputs(check, draw):
    check(*(x.mT.contiguous().mT[:, ::2] for x in draw(2, 5, 4)), upstream=-2.5)


@pytest.mark.parametrize("seed", range(5))
def test_random_problems(check, draw, seed):
    choice = random.Random(seed)
    inputs = draw(choice.randint(1, 3), choice.randint(1, 6), choice.randint(1, 6))
    for row in (row for albums in inputs for album in albums for row in album):
        row.mul_(10 ** choice.uniform(-4, 4))
    check(*inputs, delta=choice.choice([-1, 0, 0.5, 0.8]), upstream=choice.uniform(-3, 3))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("which", [0, 3], ids=["features", "importances"])
def test_nan_is_not_hidden(loss, draw, which):
    inputs = draw(1, 2, 2)
    inputs[which][0, 1, 3] = math.nan
    assert loss(*inputs, 0.8).isnan()


def test_bad_inputs_are_named(draw):
    x, x_other, beta, beta_other = draw(2, 3, 4)
    for inputs, message in [
        ((x[0], x_other, beta[0], beta_other, 0.8), r"x and beta must be \[albums, photos, d\]"),
        ((x, x_other, beta, beta, 0.8), r"x_other and beta_other .* not \[2, 4, 70\] and \[2, 3, 5\]"),
        ((x, x_other[:1], beta, beta_other[:1], 0.8), "x_other has 1 albums but x has 2"),
        ((x, x_other[..., :9], beta, beta_other, 0.8), "x_other has 9 columns but x has 70"),
        ((x, x_other, beta, beta_other[..., :2], 0.8), "beta_other has 2 columns but beta has 5"),
        ((x, x_other, beta, beta_other, 0.8, x[..., 0]), r"mask must be booleans of shape \[2, 3\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            similarity_loss(*inputs)
