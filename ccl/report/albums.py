"""The pages about albums: an evaluation's, and one album's ranking. Each is one file that needs no network."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ccl.albums.records import Album
from ccl.albums.scoring import Scored
from ccl.data.images import BadImageError, opened, read_bytes, upright
from ccl.files import json_lines, write_text
from ccl.recipes import flatten
from ccl.report.overlays import shrunk
from ccl.report.page import Rows, data_url, jpeg_url, render, series
from ccl.report.plots import line_chart
from ccl.results import METRICS, metric_rows

PER_ALBUM = "per_album.jsonl"
LOSS_TERMS = ("loss", "classification", "attention", "similarity")
VALIDATION = {key: METRICS[key] for key in ("accuracy", "mean_precision")}
BY_HEAD = {
    "mean_precision_predicted": "Mean P@K%, predicted event",
    "mean_precision_max": "Mean P@K%, maximum",
}
BEST_PHOTOS, SHOWN_EVENTS = 8, 8
LARGE, SMALL = 480, 96  # pixels on a picture's longer side


def write_evaluation(
    out: Path, results: dict[str, Any], passes: Sequence[Scored], steps: Rows = (), epochs: Rows = ()
) -> None:
    """report.html and per_album.jsonl. `steps` and `epochs` are a run's logged losses and validation results."""
    rows: Rows = [
        row | {"model": number}
        for number, scored in enumerate(passes)
        for row in scored.rows(scored.model.head)
    ]
    with json_lines(out / PER_ALBUM) as write:
        for row in rows:
            write(row)
    answers: dict[str, Counter[str]] = {}
    for row in rows:
        answers.setdefault(row["events"][0], Counter())[row["predicted"]] += 1
    charts = []
    if steps:
        charts.append(
            line_chart(series(steps, "step", {term: term for term in LOSS_TERMS}), "step", "loss", log=True)
        )
    if epochs:
        names = (
            {"accuracy": VALIDATION["accuracy"]} | BY_HEAD
            if BY_HEAD.keys() <= epochs[0].keys()
            else VALIDATION
        )
        lines = series(epochs, "epoch", names)
        charts.append(
            line_chart(lines, "epoch", "on validation albums, %", results["best_epoch"], mark_label="kept")
        )
    page = render(
        "album_report.html",
        title=out.resolve().name,
        results=results,
        metrics=metric_rows(results),
        charts=[data_url("image/svg+xml", chart) for chart in charts],
        answers=sorted(answers.items()),
        runs=len(passes),
        settings=flatten(passes[0].model.config.model_dump()) if len(passes) == 1 else {},
    )
    write_text(out / "report.html", page)


def write_ranking(out: Path, results: dict[str, Any], album: Album) -> None:
    photos = results["photos"]
    events = list(results["probabilities"])[:SHOWN_EVENTS]
    columns = events if "by_event" in photos[0] else []
    page = render(
        "album_ranking.html",
        title=album.name,
        results=results,
        events=events,
        columns=columns,
        best=[]
        if album.stored
        else [(row, _picture(album, row["file"], LARGE)) for row in photos[:BEST_PHOTOS]],
        rows=[(row, _picture(album, row["file"], SMALL)) for row in photos],
        peak=max((row["by_event"][event] for row in photos for event in columns), default=1),
    )
    write_text(out / "report.html", page)


def _picture(album: Album, photo: str, side: int) -> str | None:
    with (
        suppress(BadImageError),
        opened(read_bytes(album.source / photo)) as image,
    ):  # stored features have none
        image.draft(None, (side, side))
        picture = upright(image)
        return jpeg_url(shrunk(picture, side))
    return None
