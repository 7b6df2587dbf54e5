"""`evaluate`, `--adapt` and `locate` on small and large inputs, and start-up: `python -m benchmarks.commands`.

The model is `cub/resnet50` on a GPU and `cub/resnet18-quick` on the CPU, with random weights. Commands are
timed whole, with loading the model and writing the report, but after Python has imported its libraries.
The two start-up rows are new processes.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import ccl
from benchmarks.harness import DEVICE, measure, save
from benchmarks.photos import write_photos
from ccl.cli import main as command
from ccl.data.index import load_index
from ccl.evaluation.scoring import Rules, score_batch, upsample
from ccl.models.heatmaps import predict
from ccl.models.saved import Threshold, TrainedModel
from ccl.recipes import load_recipe

ON_GPU = DEVICE.type == "cuda"
RECIPE, SIZES = ("cub/resnet50", (32, 3000)) if ON_GPU else ("cub/resnet18-quick", (32, 256))
CLASSES = 200


def run(images: int, out: Path, *arguments: Any) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        assert command([*map(str, arguments), "--out", str(out)]) == 0
    assert json.loads((out / "results.json").read_text())["images"] == images
    return time.perf_counter() - start


def new_process(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", "ccl", *map(str, arguments)], check=True, capture_output=True)


@torch.no_grad()
def scoring_ms(model: TrainedModel, data: Path) -> float:
    """Upsampling, boxes at every threshold and counting, for one image of an evaluation batch."""
    split = load_index(data).splits["test"]
    samples, rules = [split[i] for i in range(model.config.eval.batch_size)], Rules(0.2)
    images = torch.nn.functional.interpolate(
        torch.rand(len(samples), 3, 6, 6, device=DEVICE), 224, mode="bilinear"
    )
    maps = predict(model.ready(DEVICE).network, images, model.config.eval).heatmaps
    return measure(lambda: score_batch(upsample(maps, rules), samples, data, rules))["ms"] / len(samples)


def main() -> None:
    config = load_recipe(RECIPE, {"eval.holdout": 0})
    network = ccl.create_model(config.model.backbone, CLASSES, non_local=config.model.non_local)
    model = TrainedModel(network, config, list(map(str, range(CLASSES))), Threshold(0.2, "setting"))
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save(file := folder / "model.safetensors")
        for images in SIZES:
            data = write_photos(folder / f"data{images}", CLASSES, 0, images)
            load_index(data)
            evaluate, locate = (
                ["evaluate", "--model", file, "--data", data],
                ["locate", "--model", file, data / "test"],
            )
            cases = {"evaluate": evaluate, "evaluate --adapt ccl": [*evaluate, "--adapt", "ccl"]}
            cases |= {"locate": locate, "locate --overlays false": [*locate, "--overlays", "false"]}
            for title, arguments in cases.items():
                # The first small run pays for imports and kernels, and is left out.
                times = [run(images, folder / "out", *arguments) for _ in range(1 + (images == SIZES[0]))]
                rows.append(
                    {
                        "command": title,
                        "images": images,
                        "seconds": times[-1],
                        "images_per_s": images / times[-1],
                    }
                )
            rows[-len(cases)]["boxes_share"] = (
                scoring_ms(model, data) * rows[-len(cases)]["images_per_s"] / 1e3
            )
        rows.append(
            {"command": "--help, new process", "seconds": measure(lambda: new_process("--help"))["ms"] / 1e3}
        )
        start = time.perf_counter()
        new_process("locate", "--model", file, "--out", folder / "out", data / "test/0/test0.jpg")
        rows.append({"command": "locate, new process", "images": 1, "seconds": time.perf_counter() - start})
    save("commands", rows)


if __name__ == "__main__":
    main()
