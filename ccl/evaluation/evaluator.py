"""The one pass over a split that gives every metric, on any number of ranks."""

import bisect
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ccl.config import Protocol
from ccl.console import progress
from ccl.data.geometry import WHOLE, centre_window
from ccl.data.index import Split
from ccl.data.loader import load_batches
from ccl.errors import CclError
from ccl.evaluation.adaptation import Method, adapt
from ccl.evaluation.inference import Load, Predicted, infer
from ccl.evaluation.scoremaps import save_scoremap
from ccl.evaluation.scoring import Rules, Scores, score_batch, upsample
from ccl.evaluation.tally import Tally
from ccl.files import json_lines
from ccl.models.saved import Threshold, TrainedModel
from ccl.world import World

GALLERY = 6  # best cases, and as many worst
USUAL_CROP = 224 / 256  # of the crop protocol, where `eval.resize` is unset


class Case(NamedTuple):
    quality: tuple[float, float]
    position: int  # in the split
    row: dict[str, Any]
    maps: np.ndarray  # [1 or 3, h, w]: the heatmap, and its foreground and background parts


@dataclass
class Evaluation:
    """Only the first rank's holds the counts."""

    split: Split
    tally: Tally
    cases: list[Case] = field(default_factory=list)  # the worst, then the best

    def keep_if_extreme(self, case: Case) -> None:
        bisect.insort(self.cases, case, key=lambda case: case[:2])
        if len(self.cases) > 2 * GALLERY:
            del self.cases[GALLERY]


def evaluate_split(
    model: TrainedModel,
    split: Split,
    world: World,
    *,
    protocol: Protocol = "whole",
    adaptation: Method | None = None,
    per_image: Path | None = None,
    scoremaps: Path | None = None,
    load: Load = load_batches,
) -> Evaluation:
    """Score each image of `split` once. Its labels must be the model's."""
    size, settings = model.config.model.image_size, model.config.eval
    window = (
        WHOLE if protocol == "whole" else centre_window(size, settings.resize or round(size / USUAL_CROP))
    )
    rules = Rules(model.threshold.value, protocol, window, backend=settings.backend)
    rounds = (
        adapt(model, adaptation, split, window, world, load)
        if adaptation
        else infer(model, split, window, world, load)
    )
    evaluation = Evaluation(split, Tally(rules))
    annotated = split.annotated
    seen = np.zeros(len(split), np.uint8)
    with (
        json_lines(per_image if world.first else None) as write,
        progress("Evaluating", len(split)) as advance,
    ):
        for predicted in rounds:
            own = predicted and _score(predicted, model, split, rules, scoremaps)
            for indices, scores, maps in filter(None, world.collect(own)):
                evaluation.tally.add(scores)
                np.add.at(seen, indices, 1)
                for index, row, row_maps in zip(indices, scores.rows, maps, strict=True):
                    write(row)
                    if not annotated or "iou" in row or "pxap" in row:
                        evaluation.keep_if_extreme(Case(_quality(row), int(index), row, row_maps))
                advance(len(indices))
    assert not world.first or (seen == 1).all(), "each image must be scored exactly once"
    return evaluation


def with_validated_threshold(model: TrainedModel, validation: Evaluation, world: World) -> TrainedModel:
    """The model with the threshold that suits the validation images, unless a setting fixes it."""
    best = world.on_first(validation.tally.best_threshold)
    if model.config.eval.threshold is not None or best is None:
        return model
    return replace(model, threshold=Threshold(best, "validation"))


def _score(
    predicted: Predicted, model: TrainedModel, split: Split, rules: Rules, scoremaps: Path | None
) -> tuple[np.ndarray, Scores, np.ndarray]:
    log_probabilities, heatmaps, parts = predicted.prediction
    samples = [split[index] for index in predicted.indices]
    maps = upsample(heatmaps, rules)
    scores = score_batch(maps, samples, split.root, rules)
    if not (heatmaps.isfinite().all() and log_probabilities.isfinite().all()):
        raise CclError(
            f"the model's output is not finite near {samples[0].name}; if adapting, lower --adapt.lr"
        )
    if scoremaps:
        for sample, score_map in zip(samples, maps.cpu().numpy(), strict=True):
            save_scoremap(scoremaps, sample.name, score_map)

    best, classes = log_probabilities.max(1)
    own = log_probabilities.gather(1, predicted.labels[:, None])
    earlier = torch.arange(log_probabilities.shape[1], device=own.device) < predicted.labels[:, None]
    ranks = 1 + ((log_probabilities > own) | ((log_probabilities == own) & earlier)).sum(
        1
    )  # ties as `max` breaks them
    columns = classes.tolist(), best.exp().tolist(), ranks.tolist()
    for row, sample, guess, score, rank in zip(scores.rows, samples, *columns, strict=True):
        row |= {
            "label": model.classes[sample.label],
            "predicted": model.classes[guess],
            "score": score,
            "rank": rank,
        }
    small = heatmaps[:, None] if parts is None else torch.cat([heatmaps[:, None], parts], 1)
    return predicted.indices, scores, small.cpu().numpy()


def _quality(row: dict[str, Any]) -> tuple[float, float]:
    """Localization where there is a truth to compare with, and then how sure the right or wrong class was."""
    return row.get("iou", row.get("pxap", 0) / 100), row["score"] if row["rank"] == 1 else -row["score"]
