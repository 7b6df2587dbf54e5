"""The order of a search: one training for each training setting, trials on each model, and the test last."""

import math
import shutil
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from ccl.config import Config
from ccl.console import say
from ccl.results import METRICS, plain
from ccl_tune.jobs import Job
from ccl_tune.ledger import Ledger, Record, Training
from ccl_tune.plan import Plan
from ccl_tune.proposals import propose
from ccl_tune.space import Settings
from ccl_tune.subjects import AnyConfig


def run_folder(out: Path, training: Training) -> Path:
    return out / "trainings" / training.name


def winning_config(plan: Plan, training: Training, trial: Record) -> AnyConfig:
    if not isinstance(plan.config, Config):
        return plan.configure(training.settings)
    threshold = trial.results.get("threshold", plan.config.eval.threshold)
    return plan.configure(training.settings | trial.settings | {"eval.threshold": threshold})


class Agenda:
    """Hands out jobs and writes their outcomes to the ledger. Work that failed in an earlier run is tried again."""

    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self.plan, self.ledger = plan, ledger
        self.running: dict[str, Record] = {}
        self.exhausted: set[str] = (
            set()
        )  # stages with no more points: "" for the trainings, or a training's name
        for record in (*ledger.records(), ledger.test):
            if record.status == "failed":
                record.status, record.cause = "open", ""

    def next_job(self) -> Job | None:
        """None if there is nothing to do until a running job ends, or nothing left at all."""
        for kind, training, record in self._open_work():
            if record.status == "open" and record.name not in self.running:
                self.running[record.name] = record
                plan = self.plan
                if kind == "test":
                    config = winning_config(plan, *self.ledger.winner(plan.objective) or ())
                else:
                    config = plan.configure(training.settings | record.settings)
                return Job(
                    kind, record.name, config, plan.adapt, plan.data, plan.out, run_folder(plan.out, training)
                )
        return None

    def note_epoch(self, training: Training, epoch: int, score: float) -> None:
        training.curve[epoch] = score
        self.ledger.save(self.plan.out)
        say(f"{_title(training)}: epoch {epoch}, {METRICS[self.plan.objective]} {score:.2f}")

    def close(self, name: str, **outcome: Any) -> None:
        """`outcome` holds the record's new fields, its status among them."""
        record = self.running.pop(name)
        for field, value in outcome.items():
            setattr(record, field, value)
        self.ledger.save(self.plan.out)
        if record.status == "failed":
            say(f"{_title(record)} failed: {plain(record.cause)}")
            return
        if isinstance(record, Training):  # it will never be resumed
            shutil.rmtree(run_folder(self.plan.out, record) / "checkpoints", ignore_errors=True)
        if record.status == "stopped":
            say(f"{_title(record)}: stopped early")
        elif record is not self.ledger.test:
            say(
                f"{_title(record)}: done, {METRICS[self.plan.objective]} {record.results[self.plan.objective]:.2f}"
            )

    def _open_work(self) -> Iterator[tuple[Literal["train", "score", "test"], Training, Record]]:
        """Trainings come first, as they take longest. New records are made only when they are reached."""
        ledger = self.ledger
        yield from (("train", training, training) for training in ledger.trainings)
        if added := self._add_training():
            yield "train", added, added
        for training in ledger.trainings:
            if training.status == "done":
                yield from (("score", training, trial) for trial in training.trials)
                if trial := self._add_trial(training):
                    yield "score", training, trial
        if not self.running and (winner := ledger.winner(self.plan.objective)):
            yield "test", winner[0], ledger.test

    def _add_training(self) -> Training | None:
        if "" in self.exhausted:
            return None
        plan, trainings = self.plan, self.ledger.trainings
        scores = self._scores(trainings)
        name = str(len(trainings) + 1)
        settings = propose(plan.training_space, plan.trainings, _tried(trainings), scores, self._seed(name))
        if settings is None:
            self.exhausted.add("")
            return None
        trainings.append(Training(name=name, settings=settings))
        return trainings[-1]

    def _add_trial(self, training: Training) -> Record | None:
        """Optuna learns from the trials of every model, by what each gained over its own model."""
        if training.name in self.exhausted:
            return None
        plan, trials = self.plan, training.trials
        gains = [
            (settings, score - model.results[plan.objective])
            for model in self.ledger.trainings
            for settings, score in self._scores(model.trials)
        ]
        name = f"{training.name}.{len(trials) + 1}"
        settings = propose(
            plan.trial_space, plan.trials_per_training, _tried(trials), gains, self._seed(name)
        )
        if settings is None:
            self.exhausted.add(training.name)
            return None
        trials.append(Record(name=name, settings=settings))
        return trials[-1]

    def _scores(self, records: Sequence[Record]) -> list[tuple[Settings, float]]:
        """A failure counts as the worst score, or Optuna would keep returning to what looks unexplored."""
        ended = (record for record in records if record.status != "open")
        return [(record.settings, record.results.get(self.plan.objective, -math.inf)) for record in ended]

    def _seed(self, name: str) -> int:
        return zlib.crc32(name.encode(), self.plan.config.seed)


def _tried(records: Sequence[Record]) -> list[Settings]:
    return [record.settings for record in records]


def _title(record: Record) -> str:
    kind = "Training" if isinstance(record, Training) else "Trial"
    return f"{kind} {record.name}" + (f" ({plain(record.settings)})" if record.settings else "")
