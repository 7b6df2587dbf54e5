import json

import pytest
import timm
import torch
import torchvision
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ccl
from ccl.config import ModelConfig
from ccl.errors import UserError
from ccl.models.saved import load_saved
from ccl.models.weights import load_initial_weights


@pytest.mark.download
@pytest.mark.parametrize(
    ("backbone", "layer", "size"), [("resnet18", "layer3", 96), ("inception_v3", "Mixed_6e", 139)]
)
@torch.no_grad()
def test_pretrained_features_equal_timms(backbone, layer, size):
    ours = ccl.create_model(backbone, num_classes=2, pretrained=True).eval()
    theirs = timm.create_model(f"{backbone}.tv_in1k", pretrained=True).eval()
    seen = []
    for network in (ours.backbone, theirs):
        network.get_submodule(layer).register_forward_hook(lambda _, __, output: seen.append(output))
    images = torch.rand(1, 3, size, size)
    ours(images)
    theirs(
        torchvision.transforms.functional.normalize(
            images, theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"]
        )
    )
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_local_torchvision_state_dict_loads(tmp_path, suffix):
    state = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"]).state_dict(
        prefix="features."
    )
    file = tmp_path / f"vgg{suffix}"
    (torch.save if suffix == ".pth" else save_file)(state, file)
    loaded = ccl.create_model("vgg16", num_classes=2, weights=str(file), wide=True).backbone.state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())
    with pytest.raises(UserError, match="does not fit resnet18"):
        ccl.create_model("resnet18", num_classes=2, weights=str(file))


def test_a_local_timm_state_dict_is_fitted_to_the_image_size(tmp_path):
    state, file = timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors"
    save_file(state, file)
    loaded = ccl.create_model("test_vit", num_classes=2, weights=str(file), image_size=64).backbone.model
    assert torch.equal(loaded.blocks[0].attn.qkv.weight, state["blocks.0.attn.qkv.weight"])
    assert loaded.pos_embed.shape[1] == 17 != state["pos_embed"].shape[1]
    with pytest.raises(UserError, match="does not fit test_resnet"):
        ccl.create_model("test_resnet", num_classes=2, weights=str(file))


def test_a_pickle_of_objects_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "whole.pt")
    with pytest.raises(UserError, match="not a plain state dict"):
        ccl.create_model("small", num_classes=2, weights=str(tmp_path / "whole.pt"))


@pytest.mark.parametrize("same_classes", [True, False])
def test_an_earlier_run_gives_its_classifier_only_for_the_same_classes(trained, same_classes):
    earlier, network = load_saved(trained), ccl.create_model("small", num_classes=5, non_local=False)
    config = ModelConfig(backbone="small", pretrained=False, weights=str(trained))
    load_initial_weights(network, config, earlier.classes if same_classes else list("abcde"))
    assert torch.equal(network.extractor[0].weight, earlier.network.extractor[0].weight)
    assert torch.equal(network.classifier.weight, earlier.network.classifier.weight) == same_classes


def test_the_model_file_stands_alone(trained):
    with safe_open(trained / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    assert metadata["format_version"] == "1"
    assert json.loads(metadata["classes"]) == ["burst", "diamond", "disc", "hexagon", "star"]
    assert json.loads(metadata["normalisation"])["mean"] == [0.485, 0.456, 0.406]
    assert (
        json.loads(metadata["threshold"]) == json.loads((trained / "results.json").read_text())["threshold"]
    )
    assert json.loads(metadata["config"])["model"]["image_size"] == 48


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'"format_version":"1"', b'"format_version":"2"'), "too old for"),
    ],
)
def test_a_damaged_or_newer_model_file_gets_one_message(trained, tmp_path, damage, message):
    (tmp_path / "model.safetensors").write_bytes(damage((trained / "model.safetensors").read_bytes()))
    with pytest.raises(UserError, match=message):
        ccl.load(tmp_path)


def test_other_safetensors_are_not_taken_for_a_model(trained, tmp_path):
    save_file(load_file(trained / "model.safetensors"), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="not a ccl model file"):
        ccl.load(tmp_path)
