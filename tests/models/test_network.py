import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import ccl
from ccl.config import EvalConfig
from ccl.models.heatmaps import predict, rank_weights
from ccl.models.non_local import NonLocal


@pytest.mark.parametrize(
    ("backbone", "size", "counterfactual", "millions", "billions"),
    [
        ("vgg16", 224, False, 16.2, 15.85),
        ("vgg16", 224, True, 25.6, 17.70),
        ("inception_v3", 299, False, 10.7, 5.45),
        ("inception_v3", 299, True, 24.9, 9.54),
    ],
)
def test_parameters_and_multiply_adds_are_table_viii(backbone, size, counterfactual, millions, billions):
    with torch.device("meta"):
        model = ccl.create_model(backbone, num_classes=200, counterfactual=counterfactual)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(torch.empty(1, 3, size, size, device="meta"))
    counts = counter.get_flop_counts()["Global"]  # the table leaves attention's products out
    multiply_adds = (counts[torch.ops.aten.convolution] + counts[torch.ops.aten.addmm]) / 2
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(
        millions, abs=0.1
    )
    assert multiply_adds / 1e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize(
    ("backbone", "settings", "size", "shape", "blocks"),
    [
        ("vgg16", {}, 224, (512, 14, 14), [128, 256, 512, 512]),
        ("vgg16", {"wide": True}, 224, (1024, 14, 14), [256, 512, 512]),
        ("inception_v3", {}, 299, (768, 17, 17), [192, 288, 768]),
        ("resnet50", {}, 224, (2048, 14, 14), [512, 1024, 2048]),
        ("resnet18", {}, 224, (512, 14, 14), [128, 256, 512]),
        ("resnet18", {"non_local": False}, 224, (512, 14, 14), []),
    ],
)
def test_maps_and_blocks(backbone, settings, size, shape, blocks):
    with torch.device("meta"):
        model = ccl.create_model(backbone, num_classes=3, **settings)
    output = model(torch.empty(2, 3, size, size, device="meta"))
    assert output.features.shape == output.foreground_features.shape == (2, *shape)
    assert [block.norm.num_features for block in model.modules() if isinstance(block, NonLocal)] == blocks


@pytest.mark.parametrize("channels", [16, 192, 288, 2048])
def test_non_local_is_the_equation_on_fused_attention(device, channels):
    torch.manual_seed(0)
    block, x = NonLocal(channels).eval(), torch.randn(2, channels, 5, 7)
    assert torch.equal(block(x), x)
    nn.init.ones_(block.norm.weight)
    query, key, value = (conv(x).flatten(2) for conv in (block.query, block.key, block.value))
    expected = x + block.norm(block.project((value @ (query.mT @ key).softmax(-1).mT).view_as(x)))
    fused = [
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
    ]  # without the unfused path to fall back on
    with sdpa_kernel(fused), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(block.to(device)(x.to(device)).cpu(), expected, atol=1e-3, rtol=1e-3)


def test_combinations_by_hand():
    assert rank_weights("plain", 3).tolist() == [1, 0, 0]
    assert rank_weights("negative_quadratic", 3).tolist() == [0, -0.25, -1]
    assert rank_weights("linear", 5).tolist() == [1, 0.5, 0, -0.5, -1]
    assert rank_weights("quadratic", 5).tolist() == [1, 0.25, 0, -0.25, -1]
    assert rank_weights("top_minus_bottom", 2).tolist() == [1, -1]
    assert rank_weights("top_minus_bottom", 6).tolist() == pytest.approx([1, 0, 0, 0, -1 / 3, -2 / 3])
    expected = torch.cat([torch.ones(1), torch.zeros(979), -torch.linspace(0, 2, 20) / 20])
    torch.testing.assert_close(rank_weights("top_minus_bottom", 1000), expected)


@pytest.mark.parametrize("source", ["backbone", "extractor"])
@pytest.mark.parametrize("combination", ["plain", "negative_quadratic", "top_minus_bottom"])
@torch.no_grad()
def test_the_heatmap_is_the_weighted_sum_of_class_maps(combination, source):
    torch.manual_seed(0)
    model = ccl.create_model("small", num_classes=7)
    output, labels = model(images := torch.rand(3, 3, 32, 32)), torch.tensor([6, 0, 2])
    prediction = predict(model, images, EvalConfig(combination=combination, map_source=source), labels)
    probabilities = (output.logits.softmax(1) + output.foreground_logits.softmax(1)) / 2
    torch.testing.assert_close(prediction.log_probabilities.exp(), probabilities)
    for i, features in enumerate(output.features if source == "backbone" else output.foreground_features):
        maps = torch.einsum("cd,dhw->chw", model.classifier.weight, features)
        ranked = maps[probabilities[i].argsort(descending=True)]
        expected = (
            maps[labels[i]]
            if combination == "plain"
            else (rank_weights(combination, 7)[:, None, None] * ranked).sum(0)
        )
        torch.testing.assert_close(prediction.heatmaps[i], expected)
