"""What one batch of score maps contributes to every metric, by wsolevaluation's rules (docs/evaluation.md)."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccl.config import KernelBackend, Protocol
from ccl.data.geometry import WHOLE, boxes_in_view
from ccl.data.images import BadImageError, read_mask
from ccl.data.samples import Sample
from ccl.errors import UserError
from ccl_kernels import best_iou, cam_boxes, score_maps

FRAME = 224  # maps and true boxes are compared at this size
OVERLAPS = (30, 50, 70)  # IoU thresholds, in percent
CENTRE_SHARES = np.arange(3, 11) / 10
CENTRE_BOXES = (FRAME / 2 * (1 + np.outer(CENTRE_SHARES, [-1, -1, 1, 1]))).round().clip(0, FRAME - 1)


@dataclass(frozen=True)
class Rules:
    threshold: float
    protocol: Protocol = "whole"
    window: np.ndarray = field(default_factory=WHOLE.copy)
    step: float = 0.001
    overlaps: tuple[int, ...] = OVERLAPS
    backend: KernelBackend = "auto"

    @property
    def thresholds(self) -> np.ndarray:
        return np.arange(0, 1, self.step)


class Scores(NamedTuple):
    """N images at T thresholds. The first rank adds these up."""

    rows: list[dict[str, Any]]  # one line of per_image.jsonl each
    hits: np.ndarray  # [2, overlaps, T], of the largest contour and of any, summed over the images with boxes
    centre_hits: np.ndarray  # [len(CENTRE_SHARES)]
    pixels: dict[
        int, np.ndarray
    ]  # position in the batch -> [2, T + 1] scores of background and object pixels


def upsample(heatmaps: Tensor, rules: Rules) -> Tensor:
    """A network's small maps as score maps: [N, 224, 224], each from 0 to 1."""
    interpolation: Any = "bicubic" if rules.protocol == "whole" else "bilinear"
    return score_maps(heatmaps, (FRAME, FRAME), interpolation=interpolation, backend=rules.backend)


def eight_bits(maps: Tensor) -> Tensor:
    """In float64, so that a saved map gives the same levels in any tool."""
    return (maps.double() * 255).to(torch.uint8)


def score_batch(maps: Tensor, samples: Sequence[Sample], root: Path, rules: Rules) -> Scores:
    images = eight_bits(maps)
    truths = _true_boxes(samples, rules.window)
    hits = _hits(images, truths, rules)
    boxes = (
        cam_boxes(images, (FRAME, FRAME), _fixed_thresholds(maps, rules), backend=rules.backend).cpu().numpy()
    )
    centres = np.broadcast_to(CENTRE_BOXES, (len(boxes), *CENTRE_BOXES.shape))
    iou = _iou(np.concatenate([boxes[:, None], centres], axis=1), truths)
    masked = [i for i, sample in enumerate(samples) if sample.masks]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        histograms = pool.map(lambda i: _histograms(maps[i], samples[i], root, rules), masked)
        pixels = dict(zip(masked, histograms, strict=True))

    rows, outside = [], _mass_outside_boxes(images, truths)
    for i, sample in enumerate(samples):
        row: dict[str, Any] = {"image": sample.name, "box": boxes[i].tolist()}
        if sample.boxes:
            row |= {"iou": float(iou[i, 0]), "outside_share": 100 * outside[i]}
        if i in pixels and pixels[i][1].any():
            mass = pixels[i] @ np.append(rules.thresholds, 1)
            row |= {"pxap": average_precision(pixels[i]), "outside_share": 100 * mass[0] / (mass.sum() or 1)}
        rows.append(row)
    return Scores(rows, hits.cpu().numpy(), (iou[:, 1:] >= 0.5).sum(0), pixels)


def average_precision(histograms: np.ndarray) -> float:
    """PxAP in percent: precision times the step in recall, from the top bin down."""
    background, target = histograms[:, ::-1]
    precision = target.cumsum() / np.maximum((background + target).cumsum(), 1)
    return float(100 * precision @ target / target.sum())


def union_of_masks(
    files: Sequence[str], sample: Sample, root: Path, size: int, window: np.ndarray
) -> np.ndarray:
    try:
        return np.logical_or.reduce([read_mask(root / file, size, window) for file in files])
    except BadImageError as error:
        raise UserError(f"{root / files[0]}, or another mask of {sample.name}: {error}") from error


def _mass_outside_boxes(images: Tensor, truths: np.ndarray) -> list[float]:
    """The share of each map's sum that lies in none of its true boxes. An empty map has none outside."""
    limits, place = (
        torch.from_numpy(truths).to(images.device)[..., None],
        torch.arange(FRAME).to(images.device),
    )
    across, down = ((limits[:, :, :2] <= place) & (place <= limits[:, :, 2:])).unbind(2)
    outside = ~(down[..., None] & across[:, :, None]).any(1)
    sums = [part.sum((1, 2), dtype=torch.int32).double() for part in (images * outside, images)]
    return (sums[0] / sums[1].clamp(min=1)).tolist()


def _true_boxes(samples: Sequence[Sample], window: np.ndarray) -> np.ndarray:
    """[N, K, 4], padded with -1."""
    truths = np.full((len(samples), max(1, *(len(sample.boxes) for sample in samples)), 4), -1)
    for truth, sample in zip(truths, samples, strict=True):
        truth[: len(sample.boxes)] = boxes_in_view(sample, window, FRAME)
    return truths


def _fixed_thresholds(maps: Tensor, rules: Rules) -> Tensor | float:
    if rules.protocol == "whole":
        return rules.threshold
    return (maps * (maps > rules.threshold)).mean((1, 2)).clamp(min=rules.threshold)


def _hits(images: Tensor, truths: np.ndarray, rules: Rules) -> Tensor:
    def on_device(values: Any) -> Tensor:
        return torch.as_tensor(values).to(images.device, non_blocking=True)

    annotated = on_device(truths[:, :1, 0] >= 0)
    levels = (on_device(rules.thresholds) * images.amax((1, 2))[:, None]).long()
    needed = annotated.new_zeros(len(levels), 256).scatter_(1, levels, annotated.expand_as(levels))
    best = best_iou(images, (FRAME, FRAME), on_device(truths), levels=needed, backend=rules.backend)
    iou = torch.stack([per_level.gather(1, levels) for per_level in best])
    return ((iou[:, None] >= on_device(np.array(rules.overlaps) / 100)[:, None, None]) & annotated).sum(2)


def _iou(boxes: np.ndarray, truths: np.ndarray) -> np.ndarray:
    """Of [N, A, 4] with the best of [N, K, 4], counting both end pixels: [N, A]."""
    a, b = boxes[:, :, None], truths[:, None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + 1).clip(0).prod(-1)
    union = (a[..., 2:] - a[..., :2] + 1).prod(-1) + (b[..., 2:] - b[..., :2] + 1).prod(-1) - shared
    return np.where(union > 0, shared / np.maximum(union, 1), 0).max(-1)


def _histograms(scores: Tensor, sample: Sample, root: Path, rules: Rules) -> np.ndarray:
    target = union_of_masks(sample.masks, sample, root, FRAME, rules.window)
    background = ~target
    if sample.ignore:
        background &= ~union_of_masks([sample.ignore], sample, root, FRAME, rules.window)
    values, edges = (
        scores.cpu().double().numpy(),
        np.append(rules.thresholds, [1.0, 2.0]),
    )  # 1.0 has a bin of its own
    return np.stack([np.histogram(values[part], edges)[0] for part in (background, target)])
