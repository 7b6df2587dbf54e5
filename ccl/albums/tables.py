"""`ccl albums tables`: the paper's Tables 1 to 4 on one data set, over several seeds."""

import contextlib
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ccl.albums import pairs
from ccl.albums.config import VARIANTS, AlbumConfig
from ccl.albums.data import assign_roles
from ccl.albums.job import train
from ccl.albums.layouts import read_albums
from ccl.albums.metrics import ranking_metrics
from ccl.albums.preparation import check_trainable
from ccl.albums.records import Album
from ccl.albums.scoring import over_runs
from ccl.console import console, say
from ccl.errors import UserError
from ccl.files import make_result_folder, write_text
from ccl.recipes import override
from ccl.report.page import render
from ccl.results import metric_rows, publish, text_table
from ccl.training.checkpoints import saved_in
from ccl.world import join_world

Results = dict[str, Any]
Table = tuple[str, list[str], list[list[str]]]  # title, header, rows

FULL, ABLATIONS = "rnn-distas", ("no-similarity", "max-relevance", "no-threshold")
SHOWN_PAIRS = 20


def tables(
    config: AlbumConfig, data: Path, out: Path, seeds: int = 5, models: Sequence[str] | None = None
) -> Results:
    """Each row is `config` with a variant's settings. Its runs lie in `out`/<variant>/seed-<n>, and resume."""
    listed = read_albums(data)
    splits = assign_roles(listed.albums, config.eval.holdout)
    scored = any(album.scores for album in splits.train)
    names = list(dict.fromkeys(models or (name for name in VARIANTS if scored or _needs_no_scores(name))))
    configs = {name: override(config, VARIANTS[name].settings) for name in names}
    for each in configs.values():
        check_trainable(listed, each)
    if config.seed + seeds > 2**32:
        raise UserError(f"--seed: {seeds} seeds from {config.seed} on would pass the largest, {2**32 - 1}")
    make_result_folder(out, data)

    runs: dict[str, list[Results]] = {name: [] for name in names}
    seed_range = range(config.seed, config.seed + seeds)
    for seed in seed_range:  # seed by seed, so that stopped tables are whole with fewer --seeds
        for name, each in configs.items():
            say(f"{VARIANTS[name].title}, seed {seed}")
            runs[name].append(_run(override(each, {"seed": seed}), data, out / name / f"seed-{seed}"))

    rows = {name: over_runs(done) for name, done in runs.items()}
    if any(album.scores for album in splits.test):
        rows = {
            "random": over_runs([_random_ranking(splits.test, config, seed) for seed in seed_range])
        } | rows
    results: Results = {"albums": len(splits.test), "seeds": seeds, "models": rows}
    results["labelled_pairs"] = pairs.pair_rows(pairs.labelled_pairs(listed.albums), "albums")
    results["event_pairs"] = _mean_pairs(runs.get(FULL) or runs.get("cnn-distas", []))
    shown = _tables(results)
    with join_world() as world:
        page = render("album_tables.html", title=out.resolve().name, results=results, tables=shown)
        world.on_first(lambda: write_text(out / "report.html", page))
    publish(results, out, hidden=("models", "labelled_pairs", "event_pairs"))
    screen = console()
    screen.width = max(screen.width, 110)  # Table 1 has six columns
    for title, header, cells in shown:
        screen.print(
            title, text_table(header, cells) if cells else "  This needs importance scores, and its models."
        )
    return results


def _needs_no_scores(name: str) -> bool:
    """Without scores, ScalarAS has nothing to learn from, and of the ablations only μ_sim = 0 is a control."""
    return "scalar" not in name and name not in ABLATIONS[1:]


def _run(config: AlbumConfig, data: Path, folder: Path) -> Results:
    with contextlib.redirect_stdout(io.StringIO()):
        results = train(config, data, folder)
    for checkpoint in saved_in(folder / "checkpoints")[:-1]:  # the last one lets the same command pass again
        checkpoint.unlink(missing_ok=True)
    return results


def _random_ranking(albums: list[Album], config: AlbumConfig, seed: int) -> Results:
    random = np.random.default_rng(seed)
    orders = [random.random(len(album.photos)) for album in albums]
    return {"albums": len(albums)} | ranking_metrics(albums, orders, config.eval)


def _mean_pairs(runs: list[Results]) -> list[Results]:
    total = Counter[pairs.Pair]()
    for row in (row for run in runs for row in run.get("event_pairs", ())):
        total[tuple(row["events"])] += row["photos"]
    return [row | {"photos": row["photos"] / len(runs)} for row in pairs.pair_rows(total, "photos")]


def _tables(results: Results) -> list[Table]:
    cells = {
        name: {metric: value + f" ± {sd}" * bool(sd) for metric, value, sd in metric_rows(row, digits=1)}
        for name, row in results["models"].items()
    }

    def table(title: str, names: Sequence[str], about: tuple[str, ...]) -> Table:
        chosen = {
            name: {k: v for k, v in cells[name].items() if k.startswith(about)}
            for name in names
            if name in cells
        }
        header = list(dict.fromkeys(metric for row in chosen.values() for metric in row))
        rows = [
            [
                VARIANTS[name].title if name in VARIANTS else "Random",
                *(row.get(metric, "") for metric in header),
            ]
            for name, row in chosen.items()
            if row
        ]
        return title, ["Model", *header], rows

    main = ["random", *(name for name in VARIANTS if name not in ABLATIONS)]
    people = {tuple(row["events"]): row["albums"] for row in results["labelled_pairs"]}
    found = [
        [" and ".join(row["events"]), f"{row['photos']:.1f}", str(people.get(tuple(row["events"]), 0))]
        for row in results["event_pairs"][:SHOWN_PAIRS]
    ]
    return [
        table("Table 1: event-specific ranking", main, ("P@", "MAP@")),
        table("Table 2: event recognition", main, ("Accuracy", "Any-label")),
        table("Table 3: ablations of RNN-DistAS", (FULL, *ABLATIONS), ("P@", "Accuracy")),
        (
            "Table 4: event pairs that the counterfactual table finds",
            ["Events", "Photos", "Albums with both labels"],
            found,
        ),
    ]
