"""Two ranks under the real launcher against one."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import GATED, flags, launcher, losses, rows, started, succeed, train

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("ranks")]

EXACT = {"train.batch_norm": "frozen", "loader.augment": "none", "model.non_local": True}
UNEVEN = ["--eval.batch_size", "3"]  # 20 images: seven batches, the last of two


@pytest.fixture(scope="module")
def two(scenes, trained, tmp_path_factory):
    """The folder of everything that two ranks did."""
    out = tmp_path_factory.mktemp("two")
    train(scenes, out / "grown", EXACT | {"train.zero_stage": 1, "train.max_steps": 4})
    evaluate = ["evaluate", "--model", trained, "--data", scenes]
    commands = [
        ["train", *flags(scenes, out / f"zero{n}", EXACT | {"train.zero_stage": n})] for n in range(3)
    ]
    commands += [
        [
            "train",
            *flags(scenes, out / "accumulated", EXACT | {"train.accumulation": 2, "train.zero_stage": 2}),
        ],
        ["train", *flags(scenes, out / "grown", EXACT | {"train.zero_stage": 2})],
        ["train", *flags(scenes, out / "shrunk", EXACT | {"train.zero_stage": 1, "train.max_steps": 4})],
        ["train", *flags(scenes, out / "local", {"train.max_steps": 1, "loader.augment": "none"})],
        [*evaluate, "--out", out / "evaluated", *UNEVEN, "--save_scoremaps", "true"],
        *(
            [*evaluate, "--out", out / name, "--adapt", name, "--adapt.batch_size", 6]
            for name in ("ccl", "tent")
        ),
        ["locate", "--model", trained, "--out", out / "located", scenes / "test"],
        ["train", *flags(scenes, out / "gated", GATED)],
        ["doctor", "--out", out / "doctor"],
    ]
    script = json.dumps([list(map(str, command)) for command in commands])
    succeed(
        [*launcher("--num_accelerators", 2), "--module", "tests.training.ranks_driver", script], out / "log"
    )
    return out


@pytest.fixture(scope="module")
def one(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    train(scenes, out, EXACT)
    return out


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("run", ["zero0", "zero1", "zero2", "grown"])
def test_two_ranks_give_one_ranks_losses(one, two, run):
    assert len(losses(one)) == 10 and losses(two / run) == pytest.approx(losses(one), rel=1e-4)


def test_with_a_gate_stored_features_and_a_bank_too(scenes, two, tmp_path):
    train(scenes, tmp_path, GATED)
    assert losses(two / "gated") == pytest.approx(losses(tmp_path), rel=1e-4)


def test_with_accumulation_too(scenes, two, tmp_path):
    train(scenes, tmp_path, EXACT | {"train.accumulation": 2})
    assert losses(two / "accumulated") == pytest.approx(losses(tmp_path), rel=1e-4)


def test_a_run_of_two_ranks_resumes_on_one(scenes, one, two):
    train(scenes, two / "shrunk", EXACT)
    assert losses(two / "shrunk") == pytest.approx(losses(one), rel=1e-4)


def test_local_statistics_are_merged(scenes, two, tmp_path):
    train(scenes, tmp_path, {"train.max_steps": 1, "loader.augment": "none"})
    means = (
        load_file(run / "model.safetensors")["backbone.layer0.1.running_mean"]
        for run in (tmp_path, two / "local")
    )
    torch.testing.assert_close(*means)


def test_evaluation_counts_are_the_same(scenes, trained, two, tmp_path, command):
    alone = command("evaluate", "--model", trained, "--data", scenes, "--out", tmp_path, *UNEVEN)
    assert alone.results == results(two / "evaluated")
    assert rows(tmp_path / "per_image.jsonl") == rows(two / "evaluated" / "per_image.jsonl")
    assert len(list(two.glob("evaluated/scoremaps/**/*.npy"))) == 20


@pytest.mark.parametrize("method", ["ccl", "tent"])
def test_adaptation_scores_each_image_once(two, method):
    names = [row["image"] for row in rows(two / method / "per_image.jsonl")]
    assert len(names) == len(set(names)) == results(two / method)["images"] == 20


def test_locating_is_shared(scenes, trained, two, tmp_path, command):
    alone = command("locate", "--model", trained, "--out", tmp_path, scenes / "test").results["predictions"]
    shared = results(two / "located")["predictions"]
    assert [(row["file"], row["box"]) for row in shared] == [(row["file"], row["box"]) for row in alone]
    assert len(list(two.glob("located/overlays/*/*.jpg"))) == 20


def test_doctor_tries_the_collectives(two):
    assert {row["check"]: row["status"] for row in results(two / "doctor")["checks"]}["collectives"] == "ok"


def test_a_batch_that_the_ranks_cannot_share_gets_one_line(scenes, tmp_path):
    arguments = [
        *launcher("--num_accelerators", 2),
        "ccl/train.py",
        *flags(scenes, tmp_path / "run", {"train.batch_size": 7}),
    ]
    with started(arguments, tmp_path / "log") as job:
        assert job.finish() == 2
    assert job.output.count("cannot share a batch of 7") == 1 and "Traceback" not in job.output
    assert "--train.batch_per_rank" in job.output and not (tmp_path / "run").exists()
