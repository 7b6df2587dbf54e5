"""A frozen backbone's features, computed once and read back in every epoch."""

import shutil
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ccl.console import progress
from ccl.data.sampler import fixed_plan
from ccl.files import atomic
from ccl.training.dataset import TrainingData
from ccl.training.step import TrainingStep
from ccl.world import World

MOST_BYTES = 64 * 2**30


class StoredFeatures:
    """Each rank computes a share, in whole batches, into its own file in `folder`. All ranks read all files."""

    def __init__(self, step: TrainingStep, data: TrainingData, folder: Path, world: World) -> None:
        self.step, self.data, self.world = step, data, world
        self.files = [folder / f"features-{rank}.bin" for rank in range(world.size)]
        self.shape = step.frozen_part(step.example_images(1)).shape[1:]

    def fits(self) -> bool:
        if self.world.first:
            for left_by_a_crash in self.files[0].parent.glob("features-*.bin"):
                left_by_a_crash.unlink()
        free = shutil.disk_usage(self.files[0].parent).free
        return not self.world.any(4 * self.shape.numel() * len(self.data.train) > min(MOST_BYTES, free / 2))

    def batches(self, steps: range) -> Generator[tuple[Tensor, Tensor], None, None]:
        """As `TrainingData.batches`, with features in place of images. The files last until it is closed."""
        try:
            yield from self._read(steps)
        finally:
            self.files[self.world.rank].unlink(missing_ok=True)

    def compute(self) -> None:
        world, count, size = self.world, len(self.data.train), self.data.config.eval.batch_size
        shares = [np.flatnonzero(np.arange(count) // size % world.size == rank) for rank in range(world.size)]
        own, labels = shares[world.rank], []
        plans = [fixed_plan(own[start : start + size]) for start in range(0, len(own), size)]
        with (
            atomic(self.files[world.rank], sync=False) as partial,
            partial.open("wb") as file,
            closing(self.data.load(plans)) as batches,
            progress("Computing features", count) as advance,
        ):
            for images, batch_labels in batches:
                file.write(self.step.frozen_part(images).cpu().numpy().tobytes())
                labels += batch_labels.tolist()  # another image may stand in for an unreadable one
                advance(len(images) * world.size)
        self.labels = world.gather(np.array(labels))
        self.places = np.empty((count, 2), np.int64)  # each image's file and row
        for rank, share in enumerate(shares):
            self.places[share] = np.stack([np.full_like(share, rank), np.arange(len(share))], 1)
        self.rows = {
            rank: np.memmap(file, np.float32, "r").reshape(-1, *self.shape)
            for rank, file in enumerate(self.files)
            if len(shares[rank])
        }
        world.any(False)  # no rank removes its file before all have opened it

    def _read(self, steps: range) -> Generator[tuple[Tensor, Tensor], None, None]:
        for plan in self.data.plans(steps):
            places = self.places[plan.indices]
            features, labels = (
                torch.from_numpy(np.stack([column[rank][row] for rank, row in places]))
                for column in (self.rows, self.labels)
            )
            yield (
                features.to(self.world.device, non_blocking=True),
                labels.to(self.world.device, non_blocking=True),
            )
