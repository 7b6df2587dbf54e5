"""A training job's images: checked before it starts, and watched while it runs."""

import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from torch import Tensor

from ccl.config import Config
from ccl.data.images import digest
from ccl.data.index import load_index
from ccl.data.loader import load_batches
from ccl.data.sampler import Plan, Sampler, fixed_plan, shuffled
from ccl.data.splits import assign_roles, bad_image_allowance, left_out, require_whole
from ccl.errors import UserError
from ccl.results import plain
from ccl.world import World


class TrainingData:
    def __init__(self, folder: Path, config: Config, batch: int, world: World) -> None:
        self.config, self.world = config, world
        index = load_index(folder)
        splits = assign_roles(index, config.eval.holdout)
        if splits.train is None:
            raise UserError(f"--data: {folder} has no training images")
        if len(index.classes) < 2:
            raise UserError(f"--data: {folder} has one class, and training needs two or more")
        if splits.test is None:
            raise UserError(f"--data: {folder} has no test split, and too few images to hold one out")
        if len(splits.train) < batch:
            raise UserError(
                f"{len(splits.train)} training images cannot fill a batch of {batch}: lower --train.batch_size"
            )
        for split in filter(None, (splits.val, splits.test)):
            require_whole(index, split)
        self.classes, self.train, self.val, self.test = index.classes, splits.train, splits.val, splits.test
        self.left_out = set(left_out(index, self.train, config.loader.max_bad_share))
        self.sampler = Sampler(self.train, config.loader, config.seed, batch)
        self.fingerprint = digest(ascii([self.classes, self.train.fingerprint()]).encode())
        prints = world.gather(
            [self.fingerprint, self.test.fingerprint(), self.val and self.val.fingerprint()]
        )
        if odd := [rank for rank, found in enumerate(prints) if found != prints[0]]:
            raise UserError(f"--data: rank {odd[0]} finds other images in {folder} than rank 0 does")

    def plans(self, steps: range) -> Iterator[Plan]:
        """This rank's micro-steps. Steps count from 0 here."""
        return self.sampler.plans(steps, self.world.rank, self.world.size, self.config.train.accumulation)

    def batches(self, steps: range) -> Generator[tuple[Tensor, Tensor], None, None]:
        return self.load(self.plans(steps))

    def sample_in_pairs(self, count: int) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Up to `count` whole images, drawn two of a class at a time, so that classes recur even among thousands."""
        seed, size = self.config.seed, self.config.eval.batch_size
        order = shuffled(seed, 0, len(self.train))
        by_class = order[np.argsort(self.train.columns["label"][order], kind="stable")]
        pairs = by_class[: len(order) // 2 * 2].reshape(-1, 2)
        chosen = pairs[shuffled(seed, 0, len(pairs))].ravel()[:count]
        return self.load([fixed_plan(chosen[start : start + size]) for start in range(0, len(chosen), size)])

    def load(self, plans: Iterable[Plan]) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Images and labels."""
        config, world, size = self.config, self.world, self.config.model.image_size
        with closing(
            load_batches(self.train, plans, size, config.loader, world.device, substitute=True)
        ) as batches:
            for batch in batches:
                for file in batch.unreadable.keys() - self.left_out:
                    print(f"Left out {plain(file)}: {batch.unreadable[file]}", file=sys.stderr)  # on any rank
                    self.left_out.add(file)
                    self._check_allowance(file)
                yield batch.images, batch.labels

    def pool_left_out(self) -> list[str]:
        """The images that any rank could not read."""
        self.left_out = set().union(*self.world.gather(self.left_out))
        if self.left_out:
            self._check_allowance(min(self.left_out))
        return sorted(self.left_out)

    def _check_allowance(self, example: str) -> None:
        if len(self.left_out) > bad_image_allowance(self.train, self.config.loader.max_bad_share):
            raise UserError(
                f"{len(self.left_out)} training images have become unreadable, such as {self.train.root / example}: "
                "mend them or raise --loader.max_bad_share, then run the same command to resume"
            )
