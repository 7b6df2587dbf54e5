"""`ccl evaluate`: a model on one split of a data set."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ccl.config import Protocol
from ccl.data.index import Index, Split, load_index
from ccl.data.splits import assign_roles, require_whole
from ccl.errors import UserError
from ccl.evaluation.adaptation import Method, check_adaptation
from ccl.evaluation.evaluator import evaluate_split, with_validated_threshold
from ccl.evaluation.swapping import with_swapped_accuracy
from ccl.files import make_result_folder
from ccl.models.lookup import load_model
from ccl.models.saved import TrainedModel
from ccl.paths import describe_paths
from ccl.report.page import write_report
from ccl.results import PER_IMAGE, publish
from ccl.world import join_world


def evaluate(
    model: str | Path,
    data: Path,
    out: Path,
    split: Literal["val", "test"] = "test",
    protocol: Protocol = "whole",
    adapt: Method | None = None,
    save_scoremaps: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    with join_world() as world:
        trained = load_model(model, overrides).ready(world.device)
        paths = describe_paths(trained.config, world.device)
        if adapt:
            check_adaptation(trained, adapt, world)
        index = load_index(data)
        splits = assign_roles(index, trained.config.eval.holdout)
        if (chosen := getattr(splits, split)) is None:
            fix = "; --eval.holdout takes one out of the training images" if split == "val" else ""
            raise UserError(f"--split {split}: {data} has no such images{fix}")
        images = labelled_for(trained, index, chosen)
        world.on_first(lambda: make_result_folder(out, data))

        if trained.threshold.source == "default" and splits.val and splits.val.annotated:
            validation = evaluate_split(trained, labelled_for(trained, index, splits.val), world)
            trained = with_validated_threshold(trained, validation, world)
        evaluation = evaluate_split(
            trained,
            images,
            world,
            protocol=protocol,
            adaptation=adapt,
            per_image=out / PER_IMAGE,
            scoremaps=out / "scoremaps" if save_scoremaps else None,
        )
        results = world.on_first(lambda: evaluation.tally.results(trained.threshold.source))
        if protocol == "whole" and not adapt:
            results = with_swapped_accuracy(results, trained, images, world)
        results |= {"split": images.name, "model": str(model), "adapt": adapt or "none", "paths": paths}
        if adapt:
            results["adapt_settings"] = trained.config.adapt.model_dump() | {"seed": trained.config.seed}
        world.on_first(lambda: write_report(out, results, evaluation, trained))
        return publish(results, out)


def labelled_for(model: TrainedModel, index: Index, split: Split) -> Split:
    """The split with the model's labels. Classes match by name, or by number where the data's are all numbers."""
    require_whole(index, split)
    known = {name: label for names in (model.names, model.classes) for label, name in enumerate(names)}
    numbered = all(name.isdecimal() and int(name) < len(model.classes) for name in index.classes)
    if numbered and not any(name.isdecimal() for name in known):
        known = {name: int(name) for name in index.classes}
    for label in np.unique(split.columns["label"]):
        if index.classes[label] not in known:
            raise UserError(
                f"the model has no class {index.classes[label]!r}, which {index.root} holds: "
                f"its {len(model.classes)} classes begin with {', '.join(map(repr, model.classes[:3]))}"
            )
    return split.relabel(np.array([known.get(name, -1) for name in index.classes]))
