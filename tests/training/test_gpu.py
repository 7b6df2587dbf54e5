"""What only a GPU can show: the fast paths give the plain path's losses, and the host never waits."""

import json
import sys

import pytest
import torch

import ccl
from ccl.recipes import load_recipe
from ccl.training.engine import Engine
from ccl.training.step import TrainingStep
from ccl.world import World
from tests.support import flags, free_port, losses, succeed, train

pytestmark = pytest.mark.gpu

PLAIN = {"train.cuda_graph": False, "model.non_local": True}


@pytest.mark.parametrize(
    ("settings", "step"),
    [({}, "CUDA graph"), ({"train.compile": "always"}, "torch.compile + CUDA graph")],
)
def test_fast_steps_give_the_eager_losses(scenes, tmp_path, settings, step):
    train(scenes, tmp_path / "plain", PLAIN)
    paths = train(scenes, tmp_path / "fast", PLAIN | {"train.cuda_graph": True} | settings)["paths"]
    assert (paths["step"], paths["precision"], paths["losses"], paths["boxes"]) == (
        step,
        "bfloat16",
        "triton",
        "triton",
    )
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), rel=0.05)
    counts = [
        ccl.load(tmp_path / run).model.network.batch_norms()[0].num_batches_tracked
        for run in ("fast", "plain")
    ]
    assert counts[0] == counts[1] == 10


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("backbone", ["resnet18", "vgg16", "inception_v3"])
def test_a_default_step_never_waits_for_the_gpu(backbone, graph):
    world = World(torch.device("cuda", 0))
    config = load_recipe("demo", {"train.cuda_graph": graph, "model.image_size": 96})
    step = TrainingStep(ccl.create_model(backbone, num_classes=200), config, 0, world)
    engine = Engine(step, step.parameter_groups(), config.train, 4, world)
    step.speed_up(images := step.example_images(4))
    labels = torch.arange(4, device="cuda")
    engine.set_rate(1e-5)
    first = engine.learn(images, labels)["loss"].item()
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = [engine.learn(images, labels) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms[-1]["loss"] < first


def test_two_ranks_with_synchronised_statistics_give_one_ranks_losses(scenes, tmp_path):
    settings = PLAIN | {"train.precision": "fp32", "train.max_steps": 5}
    train(scenes, tmp_path / "one", settings)
    commands = [
        ["train", *flags(scenes, tmp_path / f"zero{n}", settings | {"train.zero_stage": n})] for n in (0, 1)
    ]
    commands += [
        [
            "evaluate",
            "--adapt",
            "ccl",
            *map(str, ["--model", tmp_path / "one", "--data", scenes, "--out", tmp_path / "adapted"]),
        ]
    ]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-port",
        free_port(),
    ]
    on_gpu = {
        "CUDA_VISIBLE_DEVICES": "0",
        "DS_ACCELERATOR": "cuda",
        "SHARE_ONE_GPU": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    output = succeed(
        [*launch, "-m", "tests.training.ranks_driver", json.dumps(commands)], tmp_path / "log", on_gpu
    )
    assert "batch_norm sync" in output
    for stage in (0, 1):
        assert losses(tmp_path / f"zero{stage}") == pytest.approx(losses(tmp_path / "one"), rel=0.02)
