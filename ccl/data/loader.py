"""One interface to both loaders: plans in, batches of 8-bit pixels on the device out."""

import importlib.util
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccl.config import LoaderConfig
from ccl.data import torch_loader
from ccl.data.index import Split
from ccl.data.sampler import Plan
from ccl.errors import UserError
from ccl.world import cores_per_rank

MOST_WORKERS = 16


class Batch(NamedTuple):
    images: Tensor  # uint8 [B, 3, S, S], channels-last
    labels: Tensor  # [B]
    indices: np.ndarray  # [B], into the split
    unreadable: dict[str, str]  # file -> reason, for each image that another stands in for


def dali_installed() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def resolve_loader(config: LoaderConfig, device: torch.device) -> Literal["dali", "torch"]:
    if config.backend == "torch" or (config.backend == "auto" and device.type != "cuda"):
        return "torch"
    if dali_installed():
        return "dali"
    if config.backend == "dali":
        raise UserError("--loader.backend dali: DALI is not installed; install it or pass torch")
    return "torch"


def load_batches(
    split: Split,
    plans: Iterable[Plan],
    size: int,
    config: LoaderConfig,
    device: torch.device,
    *,
    substitute: bool = False,
) -> Generator[Batch, None, None]:
    """A batch for each plan. An unreadable image is an error, or with `substitute` gives way to the next."""
    workers = config.workers
    if workers is None:
        workers = min(cores_per_rank() - 1, MOST_WORKERS) if device.type == "cuda" else 0
    load = torch_loader.load
    if resolve_loader(config, device) == "dali":
        from ccl.data import dali_loader

        load = dali_loader.load
    with closing(load(split, plans, size, device, workers)) as stream:
        for pixels, read in stream:
            if read.unreadable and not substitute:
                file, reason = next(iter(read.unreadable.items()))
                raise UserError(f"{split.root / file}: {reason}; mend the {split.name} split first")
            labels = torch.from_numpy(split.columns["label"][read.plan.indices].astype(np.int64))
            if device.type == "cuda":
                labels = labels.pin_memory().to(device, non_blocking=True)
            yield Batch(pixels.permute(0, 3, 1, 2), labels, read.plan.indices, read.unreadable)
