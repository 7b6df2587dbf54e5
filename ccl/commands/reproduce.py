"""`ccl reproduce`: the rows of one of the paper's tables, over several seeds, beside the paper's figures."""

import contextlib
import functools
import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from rich import box
from rich.table import Table

from ccl.commands.evaluate import evaluate
from ccl.config import Config, Protocol
from ccl.console import console, say
from ccl.data.images import digest
from ccl.data.index import load_index
from ccl.evaluation.adaptation import check_settings
from ccl.files import make_result_folder, read_text, write_json
from ccl.paper_tables import TABLES, Variant
from ccl.recipes import flatten, load_recipe, override
from ccl.results import FORMAT_VERSION, METRICS, RESULTS, spread
from ccl.training.job import train
from ccl.training.run_folder import FREE_TO_CHANGE
from ccl.world import join_world

Results = dict[str, Any]

WITH_BIAS = {"eval.swap_backgrounds": True}
ALSO_SHOWN = ("max_box_acc_v2", "outside_share", "swapped_cls")


def reproduce(
    table: str,
    data: Path,
    out: Path,
    seeds: int = 3,
    base: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Results:
    """With `base`, the rows run on that recipe, and stand beside the figures of the table's last backbone."""
    metrics, variants, figures = TABLES[table]
    rows: list[Results] = []
    for published in list(figures)[-1:] if base else figures:
        for variant, reported in zip(variants, figures[published], strict=True):
            config = override(load_recipe(base or published, overrides), {**variant.training, **WITH_BIAS})
            check_settings(config, variant.adapt)
            paper = {"recipe": published} | dict(zip(metrics, reported, strict=True))
            rows.append({"recipe": base or published, "variant": variant, "config": config, "paper": paper})
    make_result_folder(out, data)
    images = {name: split.fingerprint() for name, split in load_index(data).splits.items()}

    runs: list[list[Results]] = [[] for _ in rows]
    for seed in range(seeds):  # seed by seed, so that a stopped table is whole with fewer --seeds
        for row, done in zip(rows, runs, strict=True):
            say(f"Table {table}: {row['recipe']}, {row['variant'].name}, seed {seed + 1} of {seeds}")
            config = override(row["config"], {"seed": row["config"].seed + seed})
            folder = out / f"{config.model.backbone}-{_short_digest(_what_matters(config), images)}"
            done.append(_run(config, row["variant"], data, folder))

    results = {"table": table, "seeds": seeds, "rows": list(map(_summary, rows, runs))}
    with join_world() as world:
        world.on_first(lambda: write_json(out / RESULTS, results | {"format_version": FORMAT_VERSION}))
    _show(results, list(dict.fromkeys([*metrics, *ALSO_SHOWN])))
    return results


def _run(config: Config, variant: Variant, data: Path, folder: Path) -> Results:
    """Rows and tables that train alike share `folder`."""
    trained = _once(folder, lambda: train(config, data, folder))
    unchanged = not variant.heatmap and not variant.adapt
    found: Results = {"whole": trained, "crop": trained.get("crop")} if unchanged else {}
    for protocol in get_args(Protocol):
        out = folder / f"{protocol}-{_short_digest(variant.heatmap, variant.adapt)}"
        work = functools.partial(
            evaluate, folder, data, out, "test", protocol, variant.adapt, False, variant.heatmap
        )
        found[protocol] = found.get(protocol) or _once(out, work)
    return found | {"run": folder.name}


def _once(out: Path, work: Callable[[], Results]) -> Results:
    """What `work` has left in `out`, or else its result now."""
    with join_world() as world:
        earlier = world.on_first(lambda: (out / RESULTS).exists() and json.loads(read_text(out / RESULTS)))
    with contextlib.redirect_stdout(io.StringIO()):
        return earlier or work()


def _what_matters(config: Config) -> dict[str, Any]:
    settings = flatten(config.model_dump())
    return {key: settings[key] for key in settings if key not in FREE_TO_CHANGE or key == "train.max_steps"}


def _short_digest(*values: Any) -> str:
    return digest(json.dumps(values, sort_keys=True).encode())[:8]


def _summary(row: Results, runs: list[Results]) -> Results:
    summary = {"recipe": row["recipe"], "variant": row["variant"].name, "runs": [run["run"] for run in runs]}
    for protocol in get_args(Protocol):
        present = [key for key in METRICS if key in runs[0][protocol]]
        summary[protocol] = {key: spread([run[protocol][key] for run in runs]) for key in present}
    return summary | {"paper": row["paper"]}


def _show(results: Results, metrics: list[str]) -> None:
    def cell(found: Results | None) -> str:
        return " ± ".join(f"{found[key]:.1f}" for key in ("mean", "sd") if key in found) if found else ""

    title = f"Table {results['table']}: mean ± standard deviation over {results['seeds']} seed(s)"
    table = Table("", "", *(METRICS[key] for key in metrics), title=title, box=box.HORIZONTALS)
    for row in results["rows"]:
        for name, protocol in zip((row["recipe"], row["variant"]), get_args(Protocol), strict=True):
            table.add_row(name, protocol, *(cell(row[protocol].get(key)) for key in metrics))
        paper = (str(row["paper"].get(key, "")) for key in metrics)
        table.add_row(row["paper"]["recipe"], "paper", *paper, end_section=True)
    screen = console()
    screen.width = max(screen.width, 130)
    screen.print(table)
    screen.print(
        "The paper's figures are for its own backbone and the full data set, under the crop protocol."
    )
