"""How much a model leans on the background: its accuracy once each object stands on another class's."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ccl.data.geometry import WHOLE, boxes_in_view
from ccl.data.index import Split
from ccl.data.loader import Batch, load_batches
from ccl.data.sampler import Plan, fixed_plan, mix
from ccl.evaluation import intervals
from ccl.evaluation.inference import infer
from ccl.evaluation.scoring import union_of_masks
from ccl.models.saved import TrainedModel
from ccl.world import World


def with_swapped_accuracy(
    results: dict[str, Any], model: TrainedModel, split: Split, world: World
) -> dict[str, Any]:
    """`results` with `swapped_cls`, if `eval.swap_backgrounds` asks and two classes have boxes or masks."""
    split = split.select(split.name, split.columns["has_boxes"] | split.columns["has_masks"])
    if not model.config.eval.swap_backgrounds or len(np.unique(split.columns["label"])) < 2:
        return results
    rounds = infer(model, split, WHOLE, world, Swapper(donors(split)).load)
    right = sum(
        int((done.prediction.log_probabilities.argmax(1) == done.labels).sum()) for done in rounds if done
    )
    percent = 100 * sum(world.gather(right)) / len(split)
    spans = results["intervals"] | {"swapped_cls": intervals.wilson(percent, len(split))}
    return results | {"swapped_cls": percent, "intervals": spans}


def donors(split: Split) -> np.ndarray:
    """For each image, one of another class. The choice rests on the images' names, so every model meets the same."""
    labels = split.columns["label"]
    order = np.argsort(labels, kind="stable")
    first, own = np.searchsorted(labels[order], labels), np.bincount(labels)[labels]
    drawn = (mix(split.columns["key"]) % (len(labels) - own).astype(np.uint64)).astype(np.int64)
    return order[drawn + own * (drawn >= first)]


@dataclass(frozen=True)
class Swapper:
    donors: np.ndarray

    def load(self, split: Split, plans: list[Plan], *settings: Any) -> Generator[Batch, None, None]:
        """As `load_batches`. The donor's own object is first painted over in its background's mean colour."""
        doubled = [fixed_plan(np.concatenate([plan.indices, self.donors[plan.indices]])) for plan in plans]
        with closing(load_batches(split, doubled, *settings)) as batches:
            for batch in batches:
                size, count = batch.images.shape[-1], len(batch.indices) // 2
                objects = torch.stack([_object(split, index, size) for index in batch.indices])[:, None]
                (images, donor), (kept, hidden) = (
                    batch.images.chunk(2),
                    objects.to(batch.images.device).chunk(2),
                )
                colour = (donor * ~hidden).sum((2, 3), True) // (~hidden).sum((2, 3), True).clamp(min=1)
                swapped = torch.where(kept, images, torch.where(hidden, colour.byte(), donor))
                yield Batch(swapped, batch.labels[:count], batch.indices[:count], {})


def _object(split: Split, index: int, size: int) -> Tensor:
    """Its masks if it has any, and otherwise its boxes: bool [size, size]."""
    sample = split[index]
    if sample.masks:
        return torch.from_numpy(union_of_masks(sample.masks, sample, split.root, size, WHOLE))
    inside = torch.zeros(size, size, dtype=torch.bool)
    for x0, y0, x1, y1 in boxes_in_view(sample, WHOLE, size):
        inside[y0 : y1 + 1, x0 : x1 + 1] = True
    return inside
