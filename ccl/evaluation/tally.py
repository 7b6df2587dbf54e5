"""Running totals of an evaluation, in memory that does not grow with the images, and the results they give."""

import collections
import zlib
from typing import Any

import numpy as np

from ccl.evaluation import intervals
from ccl.evaluation.scoring import CENTRE_SHARES, OVERLAPS, Rules, Scores, average_precision

GROUPS = 32  # for PxAP's jackknife
SMOOTHING = 0.05  # a validation curve is averaged over this much threshold to either side


def outcomes(row: dict[str, Any]) -> dict[str, bool]:
    """The hit-or-miss metrics that one line of per_image.jsonl can give."""
    top = {k: row["rank"] <= k for k in (1, 5)} if "rank" in row else {}
    hits = {f"top{k}_cls": hit for k, hit in top.items()}
    if "iou" in row:
        found = row["iou"] >= 0.5
        hits |= {f"top{k}_loc": hit and found for k, hit in top.items()} | {"gt_known": found}
    return hits


class Tally:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.images = 0
        self.tried: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)  # by class
        self.right: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
        self.hits = np.zeros((2, len(rules.overlaps), len(rules.thresholds)), np.int64)
        self.centre_hits = np.zeros(len(CENTRE_SHARES), np.int64)
        self.pixels = np.zeros((GROUPS, 2, len(rules.thresholds) + 1), np.int64)
        self.outside = np.zeros(3)  # how many images have an outside_share, its sum, and its sum of squares

    def add(self, scores: Scores) -> None:
        self.images += len(scores.rows)
        self.hits += scores.hits
        self.centre_hits += scores.centre_hits
        for position, histograms in scores.pixels.items():
            self.pixels[zlib.crc32(ascii(scores.rows[position]["image"]).encode()) % GROUPS] += histograms
        for row in scores.rows:
            if "outside_share" in row:
                self.outside += row["outside_share"] ** np.arange(3)
            for metric, hit in outcomes(row).items():
                self.tried[metric][row.get("label")] += 1
                self.right[metric][row.get("label")] += hit

    @property
    def with_boxes(self) -> int:
        return self.tried["gt_known"].total() if "gt_known" in self.tried else 0

    def curve(self, overlap: int, any_contour: bool) -> np.ndarray:
        """Box accuracy in percent at each threshold."""
        return 100 * self.hits[int(any_contour), self.rules.overlaps.index(overlap)] / self.with_boxes

    def results(self, threshold_source: str) -> dict[str, Any]:
        """Accuracies in percent. A metric that the data cannot give is absent."""
        shares = {
            metric: (100 * self.right[metric].total() / tried.total(), tried.total())
            for metric, tried in self.tried.items()
        }
        results: dict[str, Any] = {"images": self.images, "protocol": self.rules.protocol}
        results |= {"threshold": self.rules.threshold, "threshold_source": threshold_source}
        if count := self.with_boxes:
            results["images_with_boxes"] = count
            shares["max_box_acc"] = self.curve(50, any_contour=False).max(), count
            shares["max_box_acc_v2"] = (
                np.mean([self.curve(iou, any_contour=True).max() for iou in OVERLAPS]),
                count,
            )
            shares["centre_box"] = 100 * self.centre_hits.max() / count, count
        results |= {metric: float(percent) for metric, (percent, _) in shares.items()}
        spans = {
            metric: intervals.wilson(float(percent), count) for metric, (percent, count) in shares.items()
        }
        if self.pixels[:, 1].any():
            results["pxap"] = average_precision(self.pixels.sum(0))
            if self.pixels[:, 1].any(1).sum() > 1:
                spans["pxap"] = intervals.jackknife(average_precision, self.pixels[self.pixels.any((1, 2))])
        if self.outside[0]:
            results["outside_share"] = float(self.outside[1] / self.outside[0])
            spans["outside_share"] = np.clip(intervals.of_sums(*self.outside), 0, 100).tolist()
        return results | {"intervals": spans}

    def pixel_f1(self) -> np.ndarray:
        """F1 of the object's pixels, in percent, at each threshold."""
        background, target = self.pixels.sum(0)[:, ::-1].cumsum(1)[:, :0:-1]
        return 200 * target / np.maximum(background + target + target[0], 1)

    def best_threshold(self) -> float | None:
        """The peak of the smoothed GT-known curve, or with masks alone of pixel F1. For validation images only."""
        if not self.with_boxes and not self.pixels.any():
            return None
        curve = self.curve(50, any_contour=False) if self.with_boxes else self.pixel_f1()
        window = np.bartlett(2 * round(SMOOTHING / self.rules.step) + 3)
        smooth = np.convolve(curve, window / window.sum(), "same").round(9)
        peak = np.flatnonzero(smooth == smooth.max())
        return round(float(self.rules.thresholds[peak[len(peak) // 2]]), 6)
