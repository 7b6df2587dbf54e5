"""Frozen backbones, stored features, the gate and the bank, through whole runs."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torchvision.ops import box_convert, box_iou

import ccl
from ccl.config import LossConfig
from ccl.objectives import training_loss
from ccl.training import stored_features
from ccl.training.bank import Bank
from tests.support import GATED, flags, losses, same_weights, train


@pytest.mark.cpu
@pytest.mark.parametrize(
    "settings",
    [{}, {"model.extractor": "conv"}, {"model.counterfactual": False}],
    ids=["gate", "conv", "baseline"],
)
def test_stored_features_give_the_losses_of_computed_ones(scenes, tmp_path, monkeypatch, settings):
    settings = GATED | {"eval.map_source": "backbone", "train.precision": "fp32"} | settings
    train(scenes, tmp_path / "stored", settings)
    monkeypatch.setattr(stored_features, "MOST_BYTES", 0)
    train(scenes, tmp_path / "computed", settings)
    assert losses(tmp_path / "stored") == pytest.approx(losses(tmp_path / "computed"), rel=1e-4)
    assert (
        not (tmp_path / "stored/validation.jsonl").exists()
        and (tmp_path / "computed/validation.jsonl").exists()
    )
    assert not list(tmp_path.glob("*/checkpoints/features*"))


@pytest.mark.parametrize("stage", [0, 2])
def test_a_backbone_with_layers_that_no_loss_reaches_saves_and_resumes(scenes, tmp_path, stage):
    settings = {"model.backbone": "test_convnext", "model.counterfactual": False, "train.zero_stage": stage}
    assert [train(scenes, tmp_path, settings | {"train.max_steps": n})["steps"] for n in (1, 2)] == [1, 2]


def test_nothing_to_train_is_refused(command, scenes, tmp_path):
    arguments = flags(scenes, tmp_path, GATED | {"train.classifier_lr_scale": 0})
    assert command("train", *arguments).refused("nothing to train")


def test_a_frozen_backbone_stays_as_it_was(scenes, trained, tmp_path):
    train(scenes, tmp_path, {"model.frozen": True, "model.weights": str(trained)})
    before, after = (load_file(run / "model.safetensors") for run in (trained, tmp_path))
    assert {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])} == {
        "extractor",
        "classifier",
    }


@pytest.mark.cpu
def test_a_run_with_a_gate_and_a_bank_resumes_bit_for_bit(scenes, tmp_path):
    train(scenes, tmp_path / "whole", GATED)
    train(scenes, tmp_path / "parts", GATED | {"train.max_steps": 3})
    train(scenes, tmp_path / "parts", GATED)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


def test_a_transformer_runs_at_another_size_and_exports(command, scenes, tmp_path):
    train(
        scenes, tmp_path / "run", GATED | {"train.max_steps": 1, "model.image_size": 64, "eval.guide": "self"}
    )
    train(
        scenes, tmp_path / "smaller", GATED | {"model.weights": str(tmp_path / "run"), "train.max_steps": 1}
    )
    assert ccl.load(tmp_path / "run", combination="linear").model.threshold.source == "validation"
    flags = "--model", tmp_path / "run", "--data", scenes, "--out", tmp_path / "out"
    assert command("evaluate", *flags, "--model.image_size", 96, "--adapt", "ccl").results["images"] == 20
    assert command("evaluate", *flags, "--eval.map_source", "layer_cam").refused("convolutional")
    assert command("evaluate", *flags, "--eval.guide", "dino").refused("--eval.guide", "no timm name")
    assert command("export", *flags[:2], "--out", tmp_path / "model.onnx").status == 0


@pytest.mark.parametrize(("size", "batch"), [(7, 3), (4, 6), (6, 6)])
def test_the_bank_holds_the_latest_backgrounds(size, batch):
    bank, seen = Bank(size, 1), [0.0] * size
    for new in torch.arange(1.0, 5 * batch + 1).view(5, batch, 1):
        assert sorted(bank.exchange(new).flatten().tolist()) == seen[-size:]
        seen += new.flatten().tolist()


def test_each_foreground_meets_its_batch_and_the_bank():
    torch.manual_seed(0)
    vectors, bank, labels = torch.randn(3, 2, 5).double(), torch.randn(4, 5).double(), torch.tensor([1, 0, 1])
    classifier = torch.nn.Linear(5, 2).double()
    ours = training_loss(vectors, labels, classifier, LossConfig(), bank)["counterfactual"]
    backgrounds = [*(vectors[:, 0] - vectors[:, 1]), *bank]
    expected = sum(F.cross_entropy(classifier(vectors[:, 1] + b), labels) for b in backgrounds) / 7
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, classifier.weight)] for x in (ours, expected)))


@pytest.mark.download
def test_the_default_recipe_finds_objects_with_no_box_to_choose_a_threshold_on(command, real_data, tmp_path):
    photos = sorted((real_data / "CUB_200_2011/images").glob("00[45]*/*.jpg"))[::5]
    for photo in photos:
        (tmp_path / "birds" / photo.parent.name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "birds" / photo.parent.name / photo.name).symlink_to(photo)
    flags = "--data", tmp_path / "birds", "--out", tmp_path / "run", "--model.image_size", 168
    assert command("train", *flags).results["threshold_source"] == "default"
    names, boxes = (
        dict(line.split(" ", 1) for line in (real_data / "CUB_200_2011" / name).read_text().splitlines())
        for name in ("images.txt", "bounding_boxes.txt")
    )
    truths = {name.partition("/")[2]: list(map(float, boxes[key].split())) for key, name in names.items()}
    true = box_convert(torch.tensor([truths[photo.name] for photo in photos]), "xywh", "xyxy")
    found = torch.tensor([location.box for location in ccl.load(tmp_path / "run").locate(photos)])
    assert (box_iou(found, true).diagonal() >= 0.5).float().mean() >= 0.8
