"""A model's results on some albums, and the choice of an epoch and a ranking head on validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccl.albums.config import Head
from ccl.albums.metrics import ranking, ranking_metrics
from ccl.albums.records import Album
from ccl.albums.saved import AlbumModel
from ccl.errors import UserError
from ccl.evaluation.intervals import wilson
from ccl.results import METRICS, METRICS_AT, spread

HEADS: tuple[Head, ...] = ("predicted", "max")  # the first wins where nothing tells them apart


def require_known_events(albums: Sequence[Album], events: list[str]) -> None:
    for album in albums:
        if album.events[0] not in events:
            raise UserError(
                f"{album.source} is of the event {album.events[0]!r}, which no training album has: "
                f"the {len(events)} events begin with {', '.join(map(repr, events[:3]))}"
            )


class Scored:
    """One pass of a model over some albums."""

    def __init__(self, model: AlbumModel, albums: Sequence[Album]) -> None:
        require_known_events(albums, model.events)
        self.model, self.albums, self.outputs = model, albums, model.predict(albums)
        self.log_p = torch.cat([output.logits for output in self.outputs]).log_softmax(1)
        self.predicted = [model.events[label] for label in self.log_p.argmax(1)]

    @property
    def cross_entropy(self) -> float:
        labels = [self.model.events.index(album.events[0]) for album in self.albums]
        return -self.log_p[range(len(labels)), labels].mean().item()

    def importances(self, head: Head) -> list[np.ndarray]:
        return [output.importance(head)[0].numpy() for output in self.outputs]

    def results(self, head: Head) -> dict[str, Any]:
        model, count = self.model, len(self.albums)
        pairs = list(zip(self.predicted, self.albums, strict=True))
        results: dict[str, Any] = {"albums": count}
        results["accuracy"] = 100 * sum(event == album.events[0] for event, album in pairs) / count
        if any(len(album.events) > 1 for album in self.albums):
            results["any_label_accuracy"] = 100 * sum(event in album.events for event, album in pairs) / count
        results["intervals"] = {"accuracy": wilson(results["accuracy"], count)}
        if model.ranks_photos:
            results |= ranking_metrics(self.albums, self.importances(head), model.config.eval)
        return results | ({"head": head} if model.has_heads else {})

    def rows(self, head: Head) -> list[dict[str, Any]]:
        """One for each album."""
        rows = []
        for album, event, log_p, importance in zip(
            self.albums, self.predicted, self.log_p, self.importances(head), strict=True
        ):
            row = {
                "album": album.name,
                "events": album.events,
                "predicted": event,
                "score": log_p.max().exp().item(),
            }
            order = [album.photos[i] for i in ranking(importance)]
            rows.append(row | ({"ranking": order} if self.model.ranks_photos else {}))
        return rows


class Verdict(NamedTuple):
    """One validation. Of two, the one with the greater `merit` is better."""

    merit: tuple[float, float]
    head: Head
    row: dict[str, float]  # for the log


def validate(model: AlbumModel, albums: Sequence[Album], step: int) -> Verdict:
    """Ties, which few albums make common, go to the lower cross-entropy."""
    settings = model.config.eval
    head = HEADS[0] if settings.head == "auto" else settings.head
    if not albums:
        return Verdict((step, 0), head, {})
    scored = Scored(model, albums)
    results = {each: scored.results(each) for each in (HEADS if model.has_heads else (head,))}
    row = {"accuracy": results[head]["accuracy"], "cross_entropy": scored.cross_entropy}
    if "mean_precision" in results[head]:
        precision = {each: found["mean_precision"] for each, found in results.items()}
        head = max(precision, key=precision.__getitem__) if settings.head == "auto" else head
        row["mean_precision"] = precision[head]
        row |= {f"mean_precision_{each}": value for each, value in precision.items() if model.has_heads}
    merit = {"auto": row.get("mean_precision", row["accuracy"]), "accuracy": row["accuracy"], "last": step}
    return Verdict((merit[settings.select], -row["cross_entropy"]), head, row)


@dataclass
class Best:
    """The best validation so far, with the weights that it had. Checkpoints carry it."""

    merit: tuple[float, float] = (-np.inf, 0)
    head: Head = HEADS[0]
    step: int = 0
    weights: dict[str, Tensor] | None = None

    def offer(self, verdict: Verdict, step: int, module: torch.nn.Module) -> None:
        if verdict.merit > self.merit:
            self.merit, self.head, self.step = verdict.merit, verdict.head, step
            self.weights = {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}

    def state(self) -> dict[str, Tensor]:
        if self.weights is None:
            return {}
        facts = torch.tensor([*self.merit, HEADS.index(self.head), self.step], dtype=torch.float64)
        return {"best": facts} | {f"best/{name}": tensor for name, tensor in self.weights.items()}

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "Best":
        if "best" not in state:
            return cls()
        first, second, head, step = state["best"].tolist()
        weights = {
            name.removeprefix("best/"): tensor for name, tensor in state.items() if name.startswith("best/")
        }
        return cls((first, second), HEADS[int(head)], int(step), weights)


def over_runs(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Each metric that all runs have as their mean, and under `spread` its `mean`, `sd` and `values`."""
    results: dict[str, Any] = {"albums": runs[0]["albums"]}
    spreads = {}
    for key in (key for key in (*METRICS, *METRICS_AT) if all(key in run for run in runs)):
        if key in METRICS:
            spreads[key] = spread([run[key] for run in runs])
            results[key] = spreads[key]["mean"]
        else:
            spreads[key] = {at: spread([run[key][at] for run in runs]) for at in runs[0][key]}
            results[key] = {at: found["mean"] for at, found in spreads[key].items()}
    return results | {"spread": spreads}
