"""The stateless sampler: (seed, epoch, step) gives the batch, and (seed, epoch, sample) its augmentation.

Nothing depends on the number of ranks or on earlier draws, so a checkpoint needs only the step.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ccl.config import LoaderConfig
from ccl.data import augment
from ccl.data.geometry import WHOLE
from ccl.data.index import Split

SHIFT_SIDE = 224 / 256
CROP_ATTEMPTS = 10
DRAWS = 3 + 2 * augment.PER_IMAGE + 2 * CROP_ATTEMPTS


class Plan(NamedTuple):
    """One rank's batch: which samples, and what to do to each."""

    indices: np.ndarray  # [B], into the split
    windows: np.ndarray  # [B, 4]
    flips: np.ndarray  # [B]
    operations: np.ndarray  # [B, 2], into augment.OPERATIONS; [B, 0] without RandAugment
    signs: np.ndarray  # like operations, -1 or 1


def fixed_plan(indices: np.ndarray, window: np.ndarray = WHOLE) -> Plan:
    none = np.zeros((len(indices), 0), np.int32)
    return Plan(indices, np.tile(window, (len(indices), 1)), np.zeros(len(indices), bool), none, none)


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's one-to-one hash. Unlike NumPy's generators it is the same in every version."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _keys(seed: int, epoch: int, indices: np.ndarray) -> np.ndarray:
    return mix(mix(np.array([seed << 32 | epoch], np.uint64)) + indices.astype(np.uint64))


@functools.lru_cache(maxsize=1)
def shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.argsort(_keys(seed, epoch, np.arange(count)))


@dataclass(frozen=True)
class Sampler:
    split: Split
    config: LoaderConfig
    seed: int
    batch_size: int  # over all ranks and micro-steps

    @property
    def steps_per_epoch(self) -> int:
        """The images left over differ each epoch, and are dropped."""
        return len(self.split) // self.batch_size

    def plans(self, steps: range, rank: int = 0, ranks: int = 1, accumulation: int = 1) -> Iterator[Plan]:
        """This rank's share of each micro-step of `steps`."""
        for step in steps:
            epoch, position = divmod(step, self.steps_per_epoch)
            start = position * self.batch_size
            batch = shuffled(self.seed, epoch, len(self.split))[start : start + self.batch_size]
            for indices in batch.reshape(accumulation, ranks, -1)[:, rank]:
                yield self._plan(epoch, indices)

    def _plan(self, epoch: int, indices: np.ndarray) -> Plan:
        plan = fixed_plan(indices)
        if self.config.augment == "none":
            return plan
        bits = mix(_keys(self.seed, epoch, indices)[:, None] + np.arange(DRAWS, dtype=np.uint64))
        uniform = (bits >> np.uint64(11)) / 2.0**53
        flip, place, choices, attempts = np.split(uniform, [1, 3, 3 + 2 * augment.PER_IMAGE], axis=1)
        sides = (
            np.full_like(place, SHIFT_SIDE)
            if self.config.augment == "shift"
            else self._sides(indices, attempts)
        )
        corners = place * (1 - sides)
        plan = plan._replace(windows=np.hstack([corners, corners + sides]).clip(0, 1), flips=flip[:, 0] < 0.5)
        if self.config.augment != "rand_augment":
            return plan
        operations, signs = np.split(choices, 2, axis=1)
        return plan._replace(
            operations=(operations * len(augment.OPERATIONS)).astype(np.int32),
            signs=np.where(signs < 0.5, -1, 1).astype(np.int32),
        )

    def _sides(self, indices: np.ndarray, attempts: np.ndarray) -> np.ndarray:
        """Random resized crop: the first drawn area and aspect ratio that fit, or else the whole image."""
        rows = self.split.columns[indices]
        shape = np.maximum(rows["width"], 1) / np.maximum(rows["height"], 1)
        area = self.config.min_area + (1 - self.config.min_area) * attempts[:, :CROP_ATTEMPTS]
        ratio = (4 / 3) ** (2 * attempts[:, CROP_ATTEMPTS:] - 1) / shape[:, None]
        sides = np.sqrt(np.stack([area * ratio, area / ratio], axis=-1))
        sides = np.concatenate([sides, np.ones_like(sides[:, :1])], axis=1)
        return sides[np.arange(len(indices)), (sides <= 1).all(-1).argmax(-1)]
