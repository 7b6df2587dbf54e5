"""The jobs that need no training: a trial on a warm model and warm images, and the winner's one test."""

import functools
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ccl.commands.evaluate import evaluate
from ccl.config import Config, LoaderConfig
from ccl.data.index import Split, load_index
from ccl.data.loader import Batch, load_batches
from ccl.data.sampler import Plan, fixed_plan
from ccl.data.splits import assign_roles
from ccl.evaluation.adaptation import check_adaptation
from ccl.evaluation.evaluator import evaluate_split
from ccl.flags import OBJECTIVES
from ccl.models.saved import FILE_NAME, Threshold, TrainedModel, load_saved
from ccl.world import World, local_device
from ccl_tune.jobs import Job

MOST_WARM_BYTES = 2 * 2**30  # of decoded images, in each worker's host memory
DECODE_BATCH = 64


def score(job: Job) -> dict[str, Any]:
    """What `ccl evaluate --split val` gives, and the best threshold of this pass's curve."""
    assert isinstance(job.config, Config)
    world = World(local_device())
    model = replace(_model(job.run), config=job.config)
    if job.adapt:
        check_adaptation(model, job.adapt, world)
    images = _validation_images(job.data, job.config.eval.holdout)
    tally = evaluate_split(model, images.split, world, adaptation=job.adapt, load=images.load).tally
    results = tally.results(model.threshold.source)
    threshold = tally.best_threshold()
    scores = {key: results[key] for key in OBJECTIVES if key in results}
    return scores if threshold is None else scores | {"threshold": threshold}


def test_winner(job: Job) -> dict[str, Any]:
    """Save the winner with its trial's settings and threshold, and score the test split from that file."""
    assert isinstance(job.config, Config)
    model, found = _model(job.run), job.config.eval.threshold
    if found is not None and model.threshold.source != "setting":
        model = replace(model, threshold=Threshold(found, "validation"))
    settings = job.config.eval.model_copy(update={"threshold": model.config.eval.threshold})
    replace(model, config=job.config.model_copy(update={"eval": settings})).save(job.out / FILE_NAME)
    return evaluate(job.out, job.data, job.out / "test", adapt=job.adapt)


class WarmImages:
    """A split that is decoded once. `load` stands in for `load_batches`, for whole images without augmentation."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.decoded_as: tuple[int, str] | None = None
        self.pixels = torch.empty(0)

    def load(
        self, split: Split, plans: Iterable[Plan], size: int, config: LoaderConfig, device: torch.device
    ) -> Generator[Batch, None, None]:
        if len(split) * size * size * 3 > MOST_WARM_BYTES:
            yield from load_batches(split, plans, size, config, device)
            return
        if self.decoded_as != (size, config.backend):
            self.pixels, self.decoded_as = self._decode(size, config, device), (size, config.backend)
        for plan in plans:
            images = self.pixels[torch.as_tensor(plan.indices)].to(device).permute(0, 3, 1, 2)
            labels = torch.from_numpy(split.columns["label"][plan.indices].astype(np.int64))
            yield Batch(images, labels.to(device), plan.indices, {})

    def _decode(self, size: int, config: LoaderConfig, device: torch.device) -> torch.Tensor:
        count = len(self.split)
        pixels = torch.empty(count, size, size, 3, dtype=torch.uint8)
        plans = [
            fixed_plan(np.arange(i, min(i + DECODE_BATCH, count))) for i in range(0, count, DECODE_BATCH)
        ]
        with closing(load_batches(self.split, plans, size, config, device)) as batches:
            for batch in batches:
                pixels[torch.as_tensor(batch.indices)] = batch.images.permute(0, 2, 3, 1).cpu()
        return pixels


@functools.lru_cache(maxsize=1)
def _model(run: Path) -> TrainedModel:
    return load_saved(run).ready(local_device())


@functools.lru_cache(maxsize=1)
def _validation_images(data: Path, holdout: float) -> WarmImages:
    split = assign_roles(load_index(data), holdout).val
    assert split
    return WarmImages(split)
