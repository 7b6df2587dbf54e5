"""Rewrite the tables and the plot of docs/performance.md from the saved rows: `python -m benchmarks.report`.

A table stands between `<!-- SUBJECT -->` and `<!-- end -->`, once for each device that has rows.
"""

import csv
import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS
from ccl.recipes import load_recipe

DOCS = Path(__file__).parents[1] / "docs"
CONTEXT = ("hardware", "date", "torch", "triton")
HIDDEN = ("ms_p20", "ms_p80", "p20", "p80")  # the spread stays in the CSV files

# The model of scaling: a ring all-reduce of float32 gradients after each step, with nothing overlapped.
MODELLED = "ilsvrc/resnet50"
GPUS_PER_NODE, WITHIN_NODE, BETWEEN_NODES = 8, 200e9, 25e9  # bytes a second

Rows = list[dict[str, str]]


def saved(subject: str) -> dict[str, Rows]:
    """By device."""
    found = {}
    for path in sorted(RESULTS.glob(f"{subject}.*.csv")):
        with path.open(newline="") as file:
            found[path.suffixes[-2][1:]] = list(csv.DictReader(file))
    return found


def table(rows: Rows) -> str:
    columns = [name for name in rows[0] if name not in CONTEXT + HIDDEN]
    lines = [columns, ["---"] * len(columns), *([_short(row[name]) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def measured(subject: str) -> str:
    parts = [
        "{hardware}; torch {torch}, Triton {triton}; {date}:\n\n".format(**rows[0]) + table(rows)
        for rows in saved(subject).values()
    ]
    return "\n\n".join(parts) or "Not yet measured."


def modelled() -> str:
    import ccl

    config = load_recipe(MODELLED)
    sent = sum(parameter.nbytes for parameter in ccl.create_model(config.model.backbone, 1000).parameters())
    steps = {
        row["hardware"]: config.train.batch_size / float(row["images_per_s"])
        for device, rows in saved("training").items()
        for row in rows
        if device != "cpu" and (row["recipe"], row["implementation"]) == (MODELLED, "ccl")
    }
    rows = []
    for gpus in (2, 8, 16, 32, 64):
        seconds = 2 * (gpus - 1) / gpus * sent / (WITHIN_NODE if gpus <= GPUS_PER_NODE else BETWEEN_NODES)
        row = {"GPUs": str(gpus), "gradients_mb": str(sent / 2**20), "all_reduce_ms": str(1e3 * seconds)}
        row["step_ms for 90% efficiency"] = str(9e3 * seconds)
        rows.append(
            row | {f"efficiency on {name}": str(step / (step + seconds)) for name, step in steps.items()}
        )
    return table(rows)


def plot() -> None:
    devices = saved("training")
    figure = Figure(figsize=(7, 2.8 * len(devices)), layout="constrained")
    for axes, rows in zip(figure.subplots(len(devices), squeeze=False)[:, 0], devices.values(), strict=True):
        recipes = list(dict.fromkeys(row["recipe"] for row in rows))
        names = list(dict.fromkeys(row["implementation"] for row in rows))
        for position, name in enumerate(names):
            own = [row for row in rows if row["implementation"] == name]
            places = [
                recipes.index(row["recipe"]) + (position - (len(names) - 1) / 2) / (len(names) + 1)
                for row in own
            ]
            axes.bar(places, [float(row["images_per_s"]) for row in own], 1 / (len(names) + 1), label=name)
        axes.set_xticks(range(len(recipes)), recipes)
        axes.set(ylabel="training images/s", title=rows[0]["hardware"])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(DOCS / "training.png", dpi=100)


def _short(cell: str) -> str:
    if not re.fullmatch(r"-?\d+\.\d+(e[-+]\d+)?", cell):
        return cell
    return f"{float(cell):,.0f}" if abs(float(cell)) >= 100 else f"{float(cell):.3g}"


def main() -> None:
    def fill(match: re.Match) -> str:
        return (
            f"<!-- {match[1]} -->\n{modelled() if match[1] == 'model' else measured(match[1])}\n<!-- end -->"
        )

    page = DOCS / "performance.md"
    page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page.read_text(), flags=re.DOTALL))
    plot()


if __name__ == "__main__":
    main()
