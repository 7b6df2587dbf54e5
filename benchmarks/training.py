"""Whole training on JPEG files, through the DeepSpeed launcher, against benchmarks/plain_training.py.

    python -m benchmarks.training [RECIPE...]

`ccl` is the recipe as it stands; `ccl, short run` is what a run too short to be worth compiling gets.
On a GPU several contenders start and compile side by side, so `start_up_s` is an upper bound.
"""

import copy
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import ccl
from benchmarks.contender import Contender
from benchmarks.harness import DEVICE, save
from benchmarks.photos import write_photos
from benchmarks.plain_training import PlainModel
from ccl.config import LossConfig
from ccl.data.index import load_index
from ccl.objectives import pooled, training_loss
from ccl.recipes import load_recipe

ON_GPU = DEVICE.type == "cuda"
RECIPES = ["cub/vgg16", "cub/resnet50", "ilsvrc/resnet50", "ilsvrc/inception_v3"]
WAVES = [["ccl", "compiled"], ["ccl, short run", "amp"], ["plain"]]  # each fits an 80 GB card at once
if not ON_GPU:
    RECIPES, WAVES = ["cub/vgg16", "cub/inception_v3", "cub/resnet50"], [["ccl"], ["plain"]]
CLASSES = {"cub": 200, "ilsvrc": 1000}
LOG_EVERY = 10 if ON_GPU else 1


def check_same_loss() -> None:
    network = ccl.create_model("resnet18", num_classes=7)
    for layer in network.batch_norms():
        torch.nn.init.ones_(layer.weight)  # or the non-local blocks would add nothing
    images, labels = torch.rand(4, 3, 64, 64), torch.arange(4)
    ours = training_loss(pooled(network(images)), labels, network.classifier, LossConfig(alpha=0.1))["loss"]
    plain = PlainModel(copy.deepcopy(network), alpha=0.1)((images - network.mean) / network.std, labels)
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=0)


def launcher(ranks: int) -> list[Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master_addr", "127.0.0.1", "--master_port", probe.getsockname()[1]]
    script = Path(ccl.__file__).with_name("train.py")
    return [sys.executable, "-m", "deepspeed.launcher.runner", "--num_accelerators", ranks, *address, script]


def start(name: str, recipe: str, folder: Path) -> Contender:
    out = folder / f"{name} {recipe.replace('/', ' ')}"
    flags = ["--recipe", recipe, "--data", folder / recipe.partition("/")[0], "--out", out]
    flags += [
        "--model.pretrained",
        "false",
        "--train.log_every",
        LOG_EVERY,
        "--train.checkpoint_every",
        10**6,
    ]
    if name.startswith("ccl"):
        command = [*launcher(1), *flags, *["--train.compile", "never"] * (name != "ccl")]
    else:
        command = [sys.executable, "-m", "benchmarks.plain_training", name, *flags]
    return Contender(command, out, {"TORCHINDUCTOR_COMPILE_THREADS": "3"})


def run_wave(entries: list[tuple[str, str]], folder: Path) -> dict[tuple[str, str], dict[str, Any]]:
    with ExitStack() as stack:
        contenders = {}
        for entry in entries:
            contenders[entry] = start(*entry, folder)
            stack.callback(contenders[entry].end)
        while not all([contender.freeze_if_warm() for contender in contenders.values()]):  # noqa: C419
            time.sleep(0.05)
        window = (4, 3, 1.0) if ON_GPU else (2, 5, 0.0)
        timings = {}
        for entry, contender in contenders.items():
            timings[entry] = contender.time(*window) | {"start_up_s": contender.start_up}
            print(*entry, timings[entry], flush=True)
        return timings


def main(recipes: list[str]) -> None:
    check_same_loss()
    timings = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for family in {recipe.partition("/")[0] for recipe in recipes}:
            images = (
                (6000 if family == "cub" else 26_000) if ON_GPU else 400
            )  # on a GPU, enough to be compiled
            load_index(write_photos(folder / family, CLASSES[family], images))
        for wave in WAVES:
            for together in [recipes] if ON_GPU else [[recipe] for recipe in recipes]:
                timings |= run_wave([(name, recipe) for recipe in together for name in wave], folder)
    rows = []
    for recipe in recipes:
        for name in ("ccl", "ccl, short run", "plain", "amp", "compiled"):
            if timing := timings.get((name, recipe)):
                ratio = timings["ccl", recipe]["images_per_s"] / timing["images_per_s"]
                case = {
                    "recipe": recipe,
                    "batch": load_recipe(recipe).train.batch_size,
                    "implementation": name,
                }
                rows.append(case | timing | {"ccl_speedup": ratio})
    save("training", rows)


if __name__ == "__main__":
    main(sys.argv[1:] or RECIPES)
