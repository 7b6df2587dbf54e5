import pytest
import torch
import torch.nn.functional as F

from benchmarks.baselines import assert_matches
from ccl.models import winograd


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 5, 14, 14), (3, 8, 17, 6), (1, 256, 4, 8)])
def test_values_and_gradients_are_a_convolutions(shape):
    torch.manual_seed(0)
    inputs = torch.randn(shape), torch.randn(7, shape[1], 3, 3), torch.randn(7)
    target = torch.randn(shape[0], 7, *shape[2:])
    assert_matches(
        lambda *tensors: (winograd.winograd(*tensors) - target).square().sum(),
        lambda *tensors: (F.conv2d(*tensors, padding=1) - target).square().sum(),
        inputs,
    )


def test_the_layer_takes_it_only_where_it_pays(monkeypatch):
    monkeypatch.setattr(winograd, "MIN_MULTIPLY_ADDS", 9 * 256 * 4 * 2 * 25)
    layer = winograd.Conv3x3(256, 4)
    for batch, direct in (1, True), (2, False):
        x = torch.randn(batch, 256, 5, 5)
        result, expected = layer(x), F.conv2d(x, layer.weight, layer.bias, padding=1)
        assert torch.equal(result, expected) == direct
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)
