"""The stage that both loaders share: reading a plan's files, in worker processes if there are any."""

import signal
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ccl.data.images import BadImageError, read_sample
from ccl.data.index import Split
from ccl.data.sampler import Plan
from ccl.data.samples import Sample
from ccl.errors import UserError
from ccl.lifetime import STOP_SIGNALS

SUBSTITUTES = 1000  # how many neighbours of an unreadable image are tried

Prepare = Callable[[bytes, Sample, Plan, int], np.ndarray]  # one file of a plan, and its row, to bytes


class Read(NamedTuple):
    plan: Plan  # with the indices that were really read
    data: torch.Tensor  # uint8: every row's bytes, end to end, so that one buffer crosses processes
    lengths: list[int]
    unreadable: dict[str, str]


@dataclass
class _Files(Dataset):
    split: Split
    prepare: Prepare

    def __getitem__(self, plan: Plan) -> Read:
        unreadable: dict[str, str] = {}
        indices, rows = zip(
            *(self._read(plan, row, unreadable) for row in range(len(plan.indices))), strict=True
        )
        data = torch.from_numpy(np.concatenate(rows, axis=None))
        return Read(plan._replace(indices=np.array(indices)), data, [row.size for row in rows], unreadable)

    def _read(self, plan: Plan, row: int, unreadable: dict[str, str]) -> tuple[int, np.ndarray]:
        for index in range(plan.indices[row], plan.indices[row] + min(SUBSTITUTES, len(self.split))):
            sample = self.split[index % len(self.split)]
            try:
                return index % len(self.split), self.prepare(
                    read_sample(self.split.root, sample), sample, plan, row
                )
            except BadImageError as error:
                unreadable[sample.origin] = str(error)
        return plan.indices[row], np.zeros(0, np.uint8)  # a worker's exception would bring a traceback


def read_plans(
    split: Split, plans: Iterable[Plan], prepare: Prepare, workers: int, pin: bool = False
) -> Generator[Read, None, None]:
    loader = DataLoader(
        _Files(split, prepare),
        sampler=plans,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=min(workers, len(plans)) if isinstance(plans, list) else workers,
        pin_memory=pin,
        worker_init_fn=_outlive_signals,
        generator=torch.Generator(),  # leaves the global generator alone
    )
    for read in loader:
        if not all(read.lengths):
            file, reason = next(iter(read.unreadable.items()))
            raise UserError(
                f"{split.root / file}: {reason}, and so are the images after it: is the data still there?"
            )
        yield read


def _unchanged(read: Any) -> Any:
    return read


def _outlive_signals(_: int) -> None:
    """A signal to the whole job must leave the rank time to save. Workers end when their rank does."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
