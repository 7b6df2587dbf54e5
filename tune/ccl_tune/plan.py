"""A search, fully described, and the checks that it passes before Ray starts."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ccl.albums.extraction import absolute_backbone
from ccl.config import Config, EvalConfig
from ccl.console import say
from ccl.data.index import load_index
from ccl.data.splits import assign_roles, require_whole
from ccl.errors import UserError
from ccl.evaluation.adaptation import check_settings
from ccl.recipes import flatten, override
from ccl.training.schedule import global_batch
from ccl_tune.space import (
    MOST_CHECKED,
    Settings,
    Space,
    corners,
    count_points,
    ends,
    has_range,
    needs_training,
)
from ccl_tune.subjects import AnyConfig, Subject, subject_of


class Images(NamedTuple):
    fingerprint: str  # of all three splits
    validation: int


@dataclass(frozen=True)
class Plan:
    config: AnyConfig  # what every trial shares
    space: Space
    data: Path
    out: Path
    images: Images
    objective: str
    adapt: Literal["ccl", "tent"] | None
    trainings: int  # this and the next count only for a stage with a range
    trials_per_training: int
    early_stop: bool
    grace_epochs: int | None

    @property
    def subject(self) -> Subject:
        return subject_of(self.config)

    @property
    def training_space(self) -> Space:
        return {key: values for key, values in self.space.items() if needs_training(key)}

    @property
    def trial_space(self) -> Space:
        return {key: values for key, values in self.space.items() if not needs_training(key)}

    @property
    def size(self) -> tuple[int, int]:
        """The number of trainings, and of trials on each."""
        return (
            count_points(self.training_space, self.trainings),
            count_points(self.trial_space, self.trials_per_training),
        )

    @property
    def epochs(self) -> list[int]:
        return ends(self.space.get("train.epochs", [self.config.train.epochs]))

    def configure(self, settings: Settings) -> AnyConfig:
        """A training's or a trial's config. A relative path to weights is resolved here, not on some node."""
        config = override(self.config, settings)
        if not isinstance(config, Config):
            return override(config, {"features.backbone": absolute_backbone(config.features.backbone)})
        if weights := config.model.weights:
            return override(config, {"model.weights": str(Path(weights).expanduser().absolute())})
        return config

    def identity(self) -> dict[str, Any]:
        """All that a resumed search must share with the one that began, as JSON holds it."""
        facts = flatten(self.config.model_dump())
        facts |= {
            key: values if isinstance(values, list) else values._asdict()
            for key, values in self.space.items()
        }
        facts |= {"--data": self.images.fingerprint, "--objective": self.objective, "--adapt": self.adapt}
        facts |= {"--early_stop": self.early_stop, "--grace_epochs": self.grace_epochs}
        if has_range(self.training_space):
            facts["--trainings"] = self.trainings
        if has_range(self.trial_space):
            facts["--trials_per_training"] = self.trials_per_training
        return json.loads(json.dumps(facts))

    def check(self, ranks: int) -> None:
        """Refuse settings that fit singly but not together."""
        configs = [
            override(self.config, point) for point in itertools.islice(corners(self.space), MOST_CHECKED)
        ]
        for config in configs:
            global_batch(config.train, ranks)
        networks = {
            (config.model, config.eval.map_source, config.eval.guide): config
            for config in configs
            if isinstance(config, Config)
        }
        for config in networks.values():
            check_settings(config, self.adapt)
        only_gates = {source for _, source, _ in networks} == {"gate"}
        if only_gates and self.objective != "top1_cls" and all(map(_spares_the_gate, self.space)):
            raise UserError(
                f"--objective {self.objective}: these settings change the classifier, and the gate's heatmap does not "
                "depend on it: pass --objective top1_cls, or a --recipe of the paper's method"
            )

    def warn_if_one_batch(self) -> None:
        """Adaptation predicts a batch before it learns from it, so in a single batch its loss changes nothing."""
        if not isinstance(self.config, Config):
            return
        batch = min(ends(self.space.get("adapt.batch_size", [self.config.adapt.batch_size])))
        if batch >= self.images.validation and any(key.startswith("adapt.") for key in self.space):
            say(
                f"Warning: the {self.images.validation} validation images fit in one adaptation batch, so the "
                "adaptation's settings cannot change a score: lower --adapt.batch_size."
            )


def _spares_the_gate(setting: str) -> bool:
    return setting.startswith(("loss.", "adapt.", "train.", "loader.", "eval.combination"))


def prepare_validation(config: Config, data: Path, objective: str) -> tuple[Config, Images]:
    """The settings that leave validation images to choose on."""
    index = load_index(data)
    splits, notes = assign_roles(index, config.eval.holdout), []
    if splits.val is None and not config.eval.holdout:
        config = override(config, {"eval.holdout": EvalConfig().holdout})
        splits = assign_roles(index, config.eval.holdout)
        notes.append(
            f"eval.holdout is {config.eval.holdout} in place of 0: a search needs validation images."
        )
    if not (splits.train and splits.val and splits.test):
        raise UserError(f"--data: {data} has too few images for a training, a validation and a test split")
    for split in (splits.val, splits.test):
        require_whole(index, split)

    boxes, masks = (splits.val.columns[column].any() for column in ("has_boxes", "has_masks"))
    possible = {"max_box_acc_v2": boxes, "max_box_acc": boxes, "pxap": masks, "top1_cls": True}
    if not possible[objective]:
        others = [name for name in ("max_box_acc_v2", "pxap") if possible[name]]
        raise UserError(
            f"--objective {objective}: {data} has no {'masks' if objective == 'pxap' else 'boxes'} to validate on; "
            "pass --objective top1_cls to search on classification accuracy"
            + "".join(f", or --objective {name}" for name in others)
        )
    if splits.val.annotated and config.eval.threshold is not None:
        notes.append(f"eval.threshold {config.eval.threshold} is set aside: the validation curve gives one.")
        config = override(config, {"eval.threshold": None})
    for note in notes:
        say(note)
    fingerprint = "".join(split.fingerprint() for split in (splits.train, splits.val, splits.test))
    return config, Images(fingerprint, len(splits.val))
