"""Training speed over the ranks of this machine, at 12 images a rank: `python -m benchmarks.scaling`.

A rank is a GPU, or one core of the CPU.
"""

import os
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.contender import Contender
from benchmarks.harness import save
from benchmarks.photos import write_photos
from benchmarks.training import LOG_EVERY, ON_GPU, launcher


def main() -> None:
    available = torch.cuda.device_count() if ON_GPU else len(os.sched_getaffinity(0))
    if available == 1:
        return print("Skipped scaling: this machine has room for one rank.")
    recipe, rows = "cub/resnet50" if ON_GPU else "cub/resnet18-quick", []
    with tempfile.TemporaryDirectory() as name:
        data = write_photos(Path(name, "data"), 200, (6000 if ON_GPU else 200) * available)
        for ranks in (count for count in (1, 2, 4, 8) if count <= available):
            flags = ["--recipe", recipe, "--data", data, "--out", out := Path(name, str(ranks))]
            flags += ["--model.pretrained", "false", "--train.batch_per_rank", 12, "--train.compile", "never"]
            contender = Contender(
                [*launcher(ranks), *flags, "--train.log_every", LOG_EVERY], out, {"OMP_NUM_THREADS": "1"}
            )
            try:
                while not contender.freeze_if_warm():
                    time.sleep(0.05)
                rows.append({"recipe": recipe, "ranks": ranks} | contender.time(skip=4, rows=5, seconds=1))
            finally:
                contender.end()
            rows[-1]["efficiency"] = rows[-1]["images_per_s"] / rows[0]["images_per_s"] / ranks
    save("scaling", rows)


if __name__ == "__main__":
    main()
