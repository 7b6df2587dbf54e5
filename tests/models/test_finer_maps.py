import pytest
import timm
import torch
import torch.nn.functional as F

import ccl
from ccl.config import EvalConfig
from ccl.errors import UserError
from ccl.models.heatmaps import predict


@pytest.mark.parametrize(
    ("backbone", "size", "settings", "side"),
    [
        ("test_vit", 64, {}, 4),
        ("test_convnext", 64, {}, 2),
        ("test_resnet", 64, {"non_local": False}, 2),
        ("test_efficientnet", 96, {}, 3),
        ("swin_tiny_patch4_window7_224", 224, {}, 7),
    ],
)
def test_timm_backbones_give_a_map_and_its_gradient(backbone, size, settings, side):
    model = ccl.create_model(backbone, num_classes=3, image_size=size, **settings)
    output = model(torch.rand(2, 3, size, size))
    assert (
        output.features.shape
        == output.foreground_features.shape
        == (2, model.classifier.in_features, side, side)
    )
    assert torch.autograd.grad(output.foreground_logits.sum(), next(model.parameters()))[0].any()


@pytest.mark.parametrize(
    ("backbone", "settings", "message"),
    [
        ("resnet19", {}, "resnet19 is no timm name"),
        ("hf-hub:someone/model", {}, "--model.backbone"),
        ("resnet18", {"extractor": "gate"}, "--model.frozen true"),
        ("resnet18", {"frozen": True}, "--model.non_local false"),
    ],
)
def test_a_network_that_cannot_be_built_gets_one_message(backbone, settings, message):
    with pytest.raises(UserError, match=message):
        ccl.create_model(backbone, num_classes=2, **settings)


@pytest.mark.download
@torch.no_grad()
def test_a_transformers_map_is_timms_patches():
    name, images = "vit_small_patch14_dinov2.lvd142m", torch.rand(1, 3, 56, 56)
    ours = ccl.create_model(name, 2, True, False, image_size=56, non_local=False).eval()
    theirs = timm.create_model(name, pretrained=True, img_size=56).eval()
    (expected,) = theirs.forward_intermediates(
        (images - ours.mean) / ours.std, 1, norm=True, intermediates_only=True
    )
    torch.testing.assert_close(ours.features(images), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return ccl.create_model("small", num_classes=4, non_local=False).eval().requires_grad_(False)


def test_layer_cam_is_its_definition(model):
    images, labels = torch.rand(2, 3, 32, 32), torch.tensor([3, 1])
    found = predict(model, images, EvalConfig(combination="plain", map_source="layer_cam"), labels).heatmaps
    for image, label, heatmap in zip(images, labels, found, strict=True):
        early = model.backbone[:3](((image - model.mean) / model.std)[None]).requires_grad_()
        late = model.backbone[3:](early)
        gradients = torch.autograd.grad(model.classifier(late.mean((2, 3)))[0, label], (early, late))
        maps = [
            (g.relu() * a).sum(1, keepdim=True).relu() for g, a in zip(gradients, (early, late), strict=True)
        ]
        expected = sum(F.interpolate(part / part.max(), 16, mode="bilinear") for part in maps) / 2
        torch.testing.assert_close(heatmap, expected[0, 0].detach(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("source", ["backbone", "layer_cam"])
def test_with_flip_averaging_a_mirrored_image_gives_the_mirrored_map(model, source):
    images, config = torch.rand(2, 3, 32, 32), EvalConfig(map_source=source, guide="self", flip=True)
    own, mirrored = predict(model, images, config), predict(model, images.flip(3), config)
    torch.testing.assert_close(own.heatmaps, mirrored.heatmaps.flip(2))
    single = [predict(model, view, EvalConfig()).log_probabilities.exp() for view in (images, images.flip(3))]
    torch.testing.assert_close(own.log_probabilities.exp(), sum(single) / 2)
