"""`ccl score` as a new process, against a script with one contour search per threshold.

    python -m benchmarks.score

Both read the same .npy files on the CPU, and are timed with their start-up. They must print the same figure.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks import contour_baseline

SIZES, STEPS = (200, 5794), (0.001, 0.01)  # the second size is that of CUB's test split
BOX = (60, 50, 170, 180)
LOOP_LIMIT = 200_000  # contour searches; past this the loop's time is extrapolated from the smaller set


def loop(folder: Path, step: float) -> float:
    """MaxBoxAccV2."""
    cv2.setNumThreads(1)
    names, thresholds = (folder / "test/image_ids.txt").read_text().split(), np.arange(0, 1, step)
    hits = np.zeros((3, len(thresholds)))
    for name in names:
        image = (np.load(folder / f"{name}.npy").astype(float) * 255).astype(np.uint8)
        iou = contour_baseline.best_iou(
            image, np.array([BOX]), contour_baseline.levels_at(image, thresholds)
        )[1]
        hits += iou >= np.array([[0.3], [0.5], [0.7]])
    return 100 * hits.max(1).mean() / len(names)


def write_maps(folder: Path, count: int) -> Path:
    """A blob near the box, on noise: as many contours as real activation maps have."""
    (folder / "test").mkdir(parents=True)
    rng, names, grid = np.random.default_rng(0), [f"{n}.jpg" for n in range(count)], np.linspace(0, 1, 14)
    for name in names:
        down, across = np.exp(-(((grid - rng.uniform(0.3, 0.7, (2, 1))) / 0.25) ** 2))
        cam = np.outer(down, across) + rng.normal(0, 0.05, (14, 14))
        np.save(folder / f"{name}.npy", contour_baseline.score_map(cam.astype(np.float32), (224, 224)))
    for file, rest in (
        ("image_ids", ""),
        ("image_sizes", ",224,224"),
        ("localization", ",{},{},{},{}".format(*BOX)),
    ):
        (folder / f"test/{file}.txt").write_text("".join(f"{name}{rest}\n" for name in names))
    return folder


def timed(cores: int, *arguments: object) -> tuple[float, str]:
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": str(cores), "CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        check=True,
        capture_output=True,
        text=True,
    )
    return time.perf_counter() - start, done.stdout


def main() -> None:
    from benchmarks.harness import save  # the loop's process must not wait for PyTorch

    rows, per_map = [], {}
    with tempfile.TemporaryDirectory() as name:
        folders = {count: write_maps(Path(name, str(count)), count) for count in SIZES}
        for step, (count, folder) in itertools.product(STEPS, folders.items()):
            expected = None
            if count / step <= LOOP_LIMIT:
                seconds, printed = timed(1, "benchmarks.score", folder, step)
                per_map[step], expected = seconds / count, float(printed)
            for cores in sorted({1, len(os.sched_getaffinity(0))}):
                flags = ["--scoremap_root", folder, "--metadata_root", folder, "--cam_curve_interval", step]
                seconds, _ = timed(cores, "ccl", "score", *flags, "--out", folder / "out")
                found = json.loads((folder / "out/results.json").read_text())["max_box_acc_v2"]
                assert expected is None or abs(found - expected) < 1e-9, (found, expected)
                row = {
                    "step": step,
                    "maps": count,
                    "cores": cores,
                    "seconds": seconds,
                    "loop_seconds": per_map[step] * count,
                }
                rows.append(
                    row
                    | {
                        "speedup": row["loop_seconds"] / seconds,
                        "loop": "extrapolated" if expected is None else "run",
                    }
                )
    save("score", rows)


if __name__ == "__main__":
    print(loop(Path(sys.argv[1]), float(sys.argv[2]))) if sys.argv[1:] else main()
