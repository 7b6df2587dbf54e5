"""What a search leaves for people: trials.csv, objective.png, best.yaml and its results."""

import csv
import math
from typing import Any

import yaml
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ccl.files import atomic, write_text
from ccl.recipes import flatten
from ccl.results import METRICS, plain
from ccl_tune.agenda import winning_config
from ccl_tune.ledger import Ledger, Record, Training
from ccl_tune.plan import Plan
from ccl_tune.space import Range
from ccl_tune.subjects import IMAGES

Row = dict[str, Any]

TABLE, PLOTS, RECIPE = "trials.csv", "objective.png", "best.yaml"


def summarise(plan: Plan, ledger: Ledger) -> dict[str, Any]:
    """Write the files, and return the results."""
    rows = [
        _row(plan, training, trial)
        for training in ledger.trainings
        for trial in training.trials or [training]
    ]
    _write_table(plan, rows)
    results: dict[str, Any] = {"objective": plan.objective}
    if winner := ledger.winner(plan.objective):
        training, trial = winner
        config = winning_config(plan, training, trial).model_dump()
        heading = (
            f"# The winner of a search: {plan.objective} {trial.results[plan.objective]:.2f} on validation.\n"
        )
        write_text(plan.out / RECIPE, heading + yaml.safe_dump(config, sort_keys=False))
        _write_plots(plan, rows, trial.name)
        settings, named = flatten(config), plan.subject.paper_settings
        best = {name: settings[key] for name, key in named.items()}
        best |= {key: settings[key] for key in plan.space if key not in named.values()}
        results |= {"best": best, "best_trial": trial.name, "score": trial.results[plan.objective]}
        if plan.subject is IMAGES:
            best["threshold"] = ledger.test.results.get("threshold", settings["eval.threshold"])
            results["unadapted_score"] = training.results[plan.objective]
    results |= {"trials": len(rows), "trainings": len(ledger.trainings)}
    results["stopped_early"] = sum(training.status == "stopped" for training in ledger.trainings)
    results["failures"] = [{"trial": row["trial"], "cause": row["cause"]} for row in rows if row["cause"]]
    if ledger.test.status == "done":
        return results | {"test": ledger.test.results}
    return results | {
        "problems": [f"the winner's test failed: {ledger.test.cause}" if winner else "no trial finished"]
    }


def _row(plan: Plan, training: Training, trial: Record) -> Row:
    """A training that was stopped, or failed, has no trials and stands for itself."""
    row: Row = {"trial": trial.name, "status": trial.status} | training.settings | trial.settings
    row |= {key: trial.results.get(key) for key in (*plan.subject.objectives, "threshold")}
    row["unadapted"] = training.results.get(plan.objective)
    row |= {"epochs": max(training.curve, default=0), "seconds": trial.seconds, "cause": trial.cause}
    return row


def _write_table(plan: Plan, rows: list[Row]) -> None:
    metrics = [
        key for key in (*plan.subject.objectives, "threshold") if any(row[key] is not None for row in rows)
    ]
    metrics += ["unadapted"] * (plan.subject is IMAGES)
    columns = ["trial", "status", *plan.space, *metrics, "epochs", "seconds", "cause"]
    with atomic(plan.out / TABLE) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _write_plots(plan: Plan, rows: list[Row], winner: str) -> None:
    columns = min(len(plan.space), 4)
    lines = math.ceil(len(plan.space) / columns)
    with rc_context({"text.parse_math": False, "font.size": 9}), atomic(plan.out / PLOTS) as partial:
        figure = Figure(figsize=(1 + 3 * columns, 0.4 + 2.8 * lines), layout="constrained")
        panels = figure.subplots(lines, columns, sharey=True, squeeze=False).ravel()
        for axes, key in zip(panels, plan.space, strict=False):
            _plot(
                axes,
                plan,
                key,
                [row for row in rows if key in row and row[plan.objective] is not None],
                winner,
            )
        for axes in panels[len(plan.space) :]:
            axes.remove()
        marks = {
            label: mark
            for axes in figure.axes
            for mark, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=3, frameon=False)
        figure.supylabel(f"{METRICS[plan.objective]} on validation, %", fontsize=9)
        figure.savefig(partial, format="png", dpi=120)


def _plot(axes: Axes, plan: Plan, key: str, rows: list[Row], winner: str) -> None:
    values = plan.space[key]
    if isinstance(values, Range):
        axes.set_xscale("log" if values.log else "linear")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    else:  # evenly spaced, which suits names and powers of ten alike
        values = sorted(values) if all(type(value) in (int, float) for value in values) else values
        axes.set_xticks(range(len(values)), [plain(value)[-24:] for value in values], rotation=25, ha="right")
        axes.set_xlim(-0.5, len(values) - 0.5)
    for label, chosen, marker, colour, size in (
        ("trial", [row for row in rows if row["status"] == "done"], "o", "#1f77b480", 20),
        ("stopped early", [row for row in rows if row["status"] == "stopped"], "x", "grey", 20),
        ("winner", [row for row in rows if row["trial"] == winner], "*", "#d62728", 110),
    ):
        if chosen:
            x = [row[key] if isinstance(values, Range) else values.index(row[key]) for row in chosen]
            axes.scatter(x, [row[plan.objective] for row in chosen], size, colour, marker=marker, label=label)
    axes.set_xlabel(key)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
