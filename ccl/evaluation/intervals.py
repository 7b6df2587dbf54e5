"""95% confidence intervals over the choice of test images, in percent."""

import math
from collections.abc import Callable

import numpy as np

Z = 1.959964


def wilson(percent: float, images: int) -> list[float]:
    """For a share of images. For a mean of several such shares it errs on the wide side."""
    share, pull = percent / 100, Z**2 / images
    spread = Z * math.sqrt(share * (1 - share) / images + pull / (4 * images))
    return [100 * min(max((share + pull / 2 + side * spread) / (1 + pull), 0), 1) for side in (-1, 1)]


def jackknife(metric: Callable[[np.ndarray], float], groups: np.ndarray) -> list[float]:
    """For a metric of pooled counts, from leaving out each of several `groups` of images in turn."""
    total = groups.sum(0)
    spread = Z * math.sqrt((len(groups) - 1) * np.var([metric(total - group) for group in groups]))
    return [max(metric(total) - spread, 0), min(metric(total) + spread, 100)]


def of_sums(count: float, total: float, squares: float) -> list[float]:
    """For the mean of `count` values, from their sum and the sum of their squares."""
    mean = total / count
    spread = Z * math.sqrt(max(squares / count - mean**2, 0) / (count - 1)) if count > 1 else 100
    return [float(mean - spread), float(mean + spread)]


def sign_test(gains: int, losses: int) -> float:
    """The two-sided p-value of so uneven a split; for hits and misses, McNemar's exact test."""
    count = gains + losses
    log_terms = (
        math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1) - count * math.log(2)
        for k in range(min(gains, losses) + 1)
    )
    return min(1.0, 2 * sum(map(math.exp, log_terms)))
