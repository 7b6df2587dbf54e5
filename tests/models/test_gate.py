import pytest
import torch

from ccl.models.gate import Gate
from ccl.models.guide import redraw

SIDE, WIDTH = 12, 24


def scenes_of_features(seed, place, classes=4, count=48, sky=0.0):
    """Objects share one direction. Each scene has an offset of its own, far larger than that direction."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    masks = torch.zeros(count, SIDE, SIDE)
    masks[:, place[0], place[1]] = 1
    basis = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=generator)).Q
    objects = 3 * basis[0] + 1.5 * basis[2 + labels]
    offsets = 6 * torch.randn(count, 1, generator=generator) * basis[1]
    noise = 0.3 * torch.randn(count, WIDTH, SIDE, SIDE, generator=generator)
    noise += torch.linspace(-sky, sky, SIDE)[:, None] * basis[-1, :, None, None]
    return masks[:, None] * objects[..., None, None] + offsets[..., None, None] + noise, masks.bool(), labels


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "place",
    [
        pytest.param((slice(4, 8), slice(4, 8)), id="centred"),
        pytest.param((slice(0, 4), slice(0, 4)), id="in a corner"),
        pytest.param((slice(0, 2), slice(0, 12)), id="along the border"),
        pytest.param((slice(1, 11), slice(1, 11)), id="filling most of the image"),
    ],
)
def test_the_gate_opens_on_the_object_wherever_it_lies(seed, place):
    features, masks, labels = scenes_of_features(seed, place)
    gate = Gate(WIDTH)
    gate.fit(features, labels)
    scores = gate.scores(features)
    assert scores[masks].quantile(0.02) > scores[~masks].quantile(0.98)
    assert (scores.mean().item(), scores.std().item()) == pytest.approx((0, 1), abs=1e-3)
    torch.testing.assert_close(gate(features), features * torch.sigmoid(3 * scores - 1)[:, None])


def test_among_mixed_kinds_the_largest_component_need_not_be_the_object():
    features, masks, labels = scenes_of_features(0, (slice(3, 9), slice(3, 9)), sky=3)  # twice its variance
    gate = Gate(WIDTH)
    gate.fit(features, labels)
    scores = gate.scores(features)
    assert scores[masks].quantile(0.1) > scores[~masks].quantile(0.9)


def test_images_that_are_all_alike_give_a_finite_gate():
    gate = Gate(WIDTH)
    gate.fit(torch.ones(2, WIDTH, 2, 2), torch.arange(2))
    assert gate(torch.ones(1, WIDTH, 2, 2)).isfinite().all()


@pytest.mark.parametrize("seed", range(3))
def test_a_guide_spreads_a_peak_over_its_object_and_no_other(seed):
    features, masks, _ = scenes_of_features(seed, (slice(1, 7), slice(1, 10)), count=4)
    features[:, :, 9:, 6:] += 3 * torch.eye(WIDTH)[0, :, None, None]  # another thing
    peak = torch.zeros(4, 4, 4)
    peak[:, 1, 1] = 1
    for redrawn, mask in zip(redraw(peak, features), masks, strict=True):
        assert redrawn[mask].min() > redrawn[~mask].max()
