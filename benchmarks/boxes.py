"""Maps per second from small activation maps to IoUs or boxes: `python -m benchmarks.boxes`.

The baseline resizes with OpenCV and searches for contours once per threshold, on one core. The CPU path is
timed on one core too, so its ratio is per core.
"""

import itertools
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from benchmarks import contour_baseline
from benchmarks.harness import DEVICE, measure, save
from ccl_kernels import best_iou, cam_boxes, score_maps

SIZE = (224, 224)
BATCHES = (12, 1024) if DEVICE.type == "cuda" else (4, 32)
SAMPLE = 4  # distinct maps. Batches repeat them, so that the slow baseline is timed on the same work.
THRESHOLDS = {"step 0.001": np.arange(0, 1, 0.001), "step 0.01": np.arange(0, 1, 0.01), "one": [0.2]}
TRUE_BOXES = np.array([[40, 50, 170, 190], [100, 20, 200, 120]])


def generate(kind: str, side: int) -> Tensor:
    """An "object" is two overlapping blobs on faint noise. Pure "noise" has many contours at every level."""
    generator = torch.Generator().manual_seed(side)
    noise = torch.randn((SAMPLE, side, side), generator=generator)
    if kind == "noise":
        return noise
    centres = 0.3 + 0.4 * torch.rand((2, SAMPLE, 2, 1), generator=generator)
    down, across = torch.exp(-(((torch.linspace(0, 1, side) - centres) / 0.2) ** 2))
    return down.mT @ across + 0.03 * noise


def loop(images: np.ndarray, thresholds: np.ndarray) -> list[np.ndarray]:
    """For each image, its IoUs [2, T] at all `thresholds`, or its box if there is only one."""
    results = []
    for image in images:
        levels = contour_baseline.levels_at(image, thresholds)
        if len(levels) == 1:
            boxes, largest = contour_baseline.contour_boxes(image, levels[0])
            results.append(boxes[largest])
        else:
            results.append(contour_baseline.best_iou(image, TRUE_BOXES, levels))
    return results


def resize_and_loop(maps: Tensor, thresholds: np.ndarray) -> list[np.ndarray]:
    images = [(contour_baseline.score_map(cam, SIZE) * 255).astype(np.uint8) for cam in maps.numpy()]
    return loop(images, thresholds)


def time_op(sample: Tensor, batch: int, thresholds: np.ndarray) -> dict[str, float]:
    """Time the op on `batch` maps, once its result has proved equal to the loop's."""
    maps = sample.repeat(batch // SAMPLE, 1, 1).to(DEVICE)
    images = (score_maps(maps[:SAMPLE], SIZE) * 255).byte().cpu().numpy()
    if len(thresholds) == 1:
        run = partial(cam_boxes, maps, SIZE, thresholds[0])
        result = run()
    else:
        columns = contour_baseline.levels_at(images[0], thresholds)  # every map peaks at 255
        levels = torch.zeros((batch, 256), dtype=torch.bool, device=DEVICE)
        levels[:, columns] = True
        true_boxes = torch.from_numpy(TRUE_BOXES).repeat(batch, 1, 1).to(DEVICE)
        run = partial(best_iou, maps, SIZE, true_boxes, levels=levels)
        result = torch.stack(run(), 1)[..., columns]
    np.testing.assert_array_equal(result.cpu(), loop(images, thresholds) * (batch // SAMPLE))
    return measure(run, seconds=0.1, warmup=0)


def main() -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    rows = []
    for kind, side, name in itertools.product(("object", "noise"), (14, 28), THRESHOLDS):
        sample, thresholds = generate(kind, side), THRESHOLDS[name]
        loop_ms = measure(partial(resize_and_loop, sample, thresholds), seconds=0.1, warmup=0)["ms"] / SAMPLE
        for batch in BATCHES:
            timing = time_op(sample, batch, thresholds)
            ms = timing["ms"] / batch
            case = {"maps": kind, "source": side, "thresholds": name, "batch": batch}
            speeds = {"maps_per_s": 1e3 / ms, "loop_maps_per_s": 1e3 / loop_ms, "speedup": loop_ms / ms}
            rows.append(case | timing | speeds)
    save("boxes", rows)


if __name__ == "__main__":
    main()
