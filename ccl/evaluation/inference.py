"""Running a model over a split. Each round yields this rank's share of the images, which may be none."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ccl.data.index import Split
from ccl.data.loader import Batch, load_batches
from ccl.data.sampler import fixed_plan
from ccl.models.heatmaps import Prediction, predict
from ccl.models.saved import TrainedModel
from ccl.world import World

Load = Callable[..., Generator[Batch, None, None]]  # `load_batches`, or something that gives the same batches


class Predicted(NamedTuple):
    indices: np.ndarray  # into the split
    labels: Tensor
    prediction: Prediction


def infer(
    model: TrainedModel, split: Split, window: np.ndarray, world: World, load: Load = load_batches
) -> Iterator[Predicted | None]:
    """Ranks take whole batches in turn, so every image meets the same batch at any number of ranks."""
    config, size = model.config, model.config.eval.batch_size
    starts = range(0, len(split), size)
    own = [np.arange(start, min(start + size, len(split))) for start in starts[world.rank :: world.size]]
    plans = [fixed_plan(indices, window) for indices in own]
    with closing(load(split, plans, config.model.image_size, config.loader, world.device)) as batches:
        for batch in batches:
            prediction = predict(model.network, batch.images, config.eval, batch.labels)
            yield Predicted(batch.indices, batch.labels, prediction)
    yield from itertools.repeat(None, len(starts[:: world.size]) - len(plans))
