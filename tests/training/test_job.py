"""Training on one rank, on the real DeepSpeed engine in this process."""

import json
import shutil

import pytest
import torch
import yaml
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ccl
from ccl.config import TrainConfig
from ccl.data.index import load_index
from ccl.data.loader import load_batches
from ccl.data.sampler import Sampler
from ccl.errors import CclError, UserError
from ccl.objectives import pooled, training_loss
from ccl.recipes import load_recipe
from ccl.training.schedule import Schedule, global_batch
from tests.data.builders import write_layout
from tests.support import TINY, flags, losses, needs_dali, rows, same_weights, train

FLOAT32 = {"train.precision": "fp32"}
CLOSE = 2e-2 if torch.cuda.is_available() else 1e-4  # cuDNN convolves in TF32, and not deterministically


def test_the_run_folder(trained):
    row = rows(trained / "metrics.jsonl")[-1]
    assert {"loss", "original", "foreground", "counterfactual", "decouple", "images_per_second"} < row.keys()
    assert row["step"] == 30 and 0 < row["data_wait"] < 1 and row["loss"] < losses(trained)[0] / 2
    assert [path.stem for path in sorted(trained.glob("checkpoints/step*"))] == [
        f"step-0000000{n}" for n in (20, 25, 30)
    ]
    assert yaml.safe_load((trained / "config.yaml").read_text())["run"]["versions"]["deepspeed"]
    assert load_recipe(trained / "config.yaml").model.image_size == 48
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses(trained))
    results = json.loads((trained / "results.json").read_text())
    assert results["threshold_source"] == "validation" and results["gt_known"] > results["centre_box"] + 20


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_the_engine_trains_as_plain_pytorch_does(scenes, tmp_path, device, stage):
    settings = FLOAT32 | {
        "train.zero_stage": stage,
        "train.classifier_lr_scale": 3,
        "train.backbone_lr_scale": 0.5,
    }
    settings |= {"train.accumulation": 2, "train.max_steps": 4}
    train(scenes, tmp_path, settings)

    config = load_recipe("demo", TINY | settings)
    torch.manual_seed(0)
    model = ccl.create_model("small", num_classes=5, non_local=False).to(device)
    parts = {model.backbone: 1e-3, model.extractor: 2e-3, model.classifier: 6e-3}
    adam = torch.optim.Adam([{"params": part.parameters(), "lr": lr} for part, lr in parts.items()])
    decay = torch.optim.lr_scheduler.PolynomialLR(adam, total_iters=10, power=0.9)
    split, expected = load_index(scenes).splits["train"], []
    for batch in load_batches(
        split, Sampler(split, config.loader, 0, 12).plans(range(4)), 32, config.loader, device
    ):
        halves = zip(batch.images.chunk(2), batch.labels.chunk(2), strict=True)
        loss = (
            sum(training_loss(pooled(model(x)), y, model.classifier, config.loss)["loss"] for x, y in halves)
            / 2
        )
        loss.backward()
        adam.step(), decay.step(), adam.zero_grad()
        expected.append(loss.item())
    assert losses(tmp_path) == pytest.approx(expected, rel=CLOSE)


def test_triton_gives_the_cpu_paths_losses(scenes, tmp_path):
    for backend in ("triton", "torch"):
        results = train(scenes, tmp_path / backend, FLOAT32 | {"loss.backend": backend, "train.max_steps": 3})
        assert results["paths"]["losses"] == backend
    assert losses(tmp_path / "triton") == pytest.approx(losses(tmp_path / "torch"), rel=CLOSE)


@pytest.mark.parametrize(("precision", "stage"), [("bf16", 0), ("fp16", 0), ("fp16", 2)])
def test_mixed_precision_follows_float32(scenes, tmp_path, precision, stage):
    for name in (precision, "fp32"):
        train(
            scenes,
            tmp_path / name,
            {"train.precision": name, "train.zero_stage": stage, "train.max_steps": 3},
        )
    assert losses(tmp_path / precision) != losses(tmp_path / "fp32")
    assert losses(tmp_path / precision) == pytest.approx(losses(tmp_path / "fp32"), rel=0.03)


@pytest.mark.parametrize("stage", [0, 1])
def test_an_fp16_overflow_skips_the_step_and_halves_the_scale(scenes, tmp_path, stage):
    from ccl.tensor_files import load_tensors, save_tensors

    settings = {"train.precision": "fp16", "train.zero_stage": stage}
    train(scenes, tmp_path, settings | {"train.max_steps": 1})
    (path,) = tmp_path.glob("checkpoints/step*")
    state, _ = load_tensors(path, "ccl checkpoint")
    save_tensors(path, "ccl checkpoint", state | {"loss_scale": torch.tensor([2.0**40, 1])}, {"step": 1})
    train(scenes, tmp_path, settings | {"train.max_steps": 3})
    after = load_file(path.with_name("step-000000003.safetensors"))
    assert after["loss_scale"][0] == 2.0**38 and after["updates"] == state["updates"] == 1
    assert torch.equal(after["model/network.classifier.weight"], state["model/network.classifier.weight"])


@pytest.mark.parametrize(("before", "after"), [(0, 0), (1, 1), (2, 2), (0, 2), (1, 0)])
def test_resuming_equals_never_stopping(scenes, tmp_path, device, before, after):
    train(scenes, tmp_path / "whole", FLOAT32 | {"train.zero_stage": after})
    train(scenes, tmp_path / "resumed", FLOAT32 | {"train.zero_stage": before, "train.max_steps": 3})
    train(scenes, tmp_path / "resumed", FLOAT32 | {"train.zero_stage": after})
    assert losses(tmp_path / "resumed") == pytest.approx(losses(tmp_path / "whole"), rel=10 * CLOSE)
    if before == after and device.type == "cpu":
        assert same_weights(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize("damage", [lambda data: data[:1000], lambda data: data[:-5] + b"wrong"])
def test_a_damaged_checkpoint_falls_back_and_says_so(scenes, tmp_path, command, damage):
    train(scenes, tmp_path)
    newest = tmp_path / "checkpoints" / "step-000000010.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    outcome = command("train", *flags(scenes, tmp_path))
    assert outcome.status == 0 and "Falling back to step-000000005" in outcome.stderr
    assert [row["step"] for row in rows(tmp_path / "metrics.jsonl")] == list(range(1, 11))
    for path in tmp_path.glob("checkpoints/*.safetensors"):
        path.write_bytes(b"")
    assert command("train", *flags(scenes, tmp_path)).refused("no earlier checkpoint is whole")


def test_a_non_finite_loss_names_its_step_and_overwrites_nothing(scenes, tmp_path):
    with pytest.raises(CclError, match="loss is not finite at step 2;"):
        train(scenes, tmp_path, {"train.lr": 1e30, "train.log_every": 4})
    assert not list(tmp_path.rglob("*.safetensors"))
    assert train(scenes, tmp_path, {"train.max_steps": 1})["steps"] == 1  # nothing there to protect


def test_a_run_folder_is_protected(scenes, tmp_path, command):
    out = tmp_path / "run"
    train(scenes, out, {"train.max_steps": 2})
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.name != ".lock"}
    assert command("train", *flags(scenes, out, {"loss.alpha": 0.5})).refused("loss.alpha was 0.1, now 0.5")
    assert command("train", *flags(scenes, out, {"train.max_steps": 1})).refused("already at step 2")
    with FileLock(out / "checkpoints" / ".lock"):
        assert command("train", *flags(scenes, out)).refused("in use by another job")
    other = shutil.copytree(scenes, tmp_path / "other")
    (other / "train/star/0003.jpg").unlink()
    assert command("train", *flags(other, out)).refused("other data", "60 images", "now 59")
    assert command("evaluate", "--model", out, "--data", scenes, "--out", out).refused("holds a training run")
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("loader", ["torch", pytest.param("dali", marks=needs_dali)])
@pytest.mark.parametrize("layout", ["voc", "coco", "cub", "ilsvrc", "wsol_masks", "webdataset"])
def test_every_layout_trains_and_evaluates(scenes, tmp_path, layout, loader):
    data = write_layout(layout, scenes, tmp_path / "data")
    results = train(data, tmp_path / "run", {"loader.backend": loader, "train.max_steps": 1})
    assert results["images"] == 20 and results["paths"]["loader"] == loader and not results["left_out"]
    assert ("pxap" if layout == "wsol_masks" else "max_box_acc_v2") in results


def test_bad_images(scenes, tmp_path, command):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "train/disc/0001.jpg").write_bytes(b"")
    outcome = command("train", *flags(data, tmp_path / "a"))
    assert (
        outcome.results["left_out"] == ["train/disc/0001.jpg"]
        and "train/disc/0001.jpg: empty" in outcome.stderr
    )
    assert command("train", *flags(data, tmp_path / "b", {"loader.max_bad_share": 0})).refused("0001.jpg")
    (data / "test/star/0002.jpg").write_bytes(b"no picture")
    assert command("train", *flags(data, tmp_path / "c")).refused("test/star/0002.jpg")
    assert not (tmp_path / "c").exists()


def test_two_classes_without_boxes_train_and_locate(scenes, tmp_path):
    for name in ("disc", "star"):
        shutil.copytree(scenes / "train" / name, tmp_path / "data" / name)
    results = train(tmp_path / "data", tmp_path / "run", {"eval.combination": "top_minus_bottom"})
    assert results["images"] == 2 and "top1_cls" in results and results["threshold_source"] == "default"
    assert not {"gt_known", "max_box_acc", "pxap", "centre_box"} & results.keys()
    assert ccl.load(tmp_path / "run").locate(scenes / "test/disc/0000.jpg")[0].label in ("disc", "star")


def test_frozen_parts_stay_as_they_were(scenes, tmp_path):
    train(scenes, tmp_path, {"train.batch_norm": "frozen", "train.backbone_lr_scale": 0})
    torch.manual_seed(0)
    start, end = (
        ccl.create_model("small", 5, non_local=False).state_dict(),
        load_file(tmp_path / "model.safetensors"),
    )
    assert all(torch.equal(start[name], end[name]) == name.startswith("backbone") for name in start)


def test_a_recipe_with_a_test_resize_reports_both_protocols(scenes, tmp_path):
    settings = {
        "eval.resize": 48,
        "eval.threshold": 0.3,
        "model.counterfactual": False,
        "model.non_local": True,
    }
    results = train(scenes, tmp_path, settings)
    assert (results["protocol"], results["crop"]["protocol"]) == ("whole", "crop")
    assert (results["threshold"], results["threshold_source"]) == (0.3, "setting")


def test_batch_per_rank_scales_the_rate_after_a_warm_up():
    config = TrainConfig(batch_size=72, batch_per_rank=36, lr=1e-3, epochs=10)
    schedule = Schedule(config, global_batch(config, ranks=8), steps_per_epoch=100)
    assert schedule.batch == 288 and global_batch(config, ranks=4, resumed=288) == 288
    assert schedule.rate(1) == pytest.approx(2e-3 / 50) and schedule.rate(501) == pytest.approx(
        2e-3 * 0.5**0.9
    )
    with pytest.raises(UserError, match=r"16 rank.* batch of 72.*--train.batch_per_rank"):
        global_batch(TrainConfig(batch_size=72), ranks=16)
