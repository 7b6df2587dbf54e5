"""report.html, one file that needs no network, and examples.png."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import torch
from PIL import Image

from ccl.data.geometry import boxes_in_view
from ccl.data.images import decode, read_sample, view
from ccl.evaluation.evaluator import Case, Evaluation
from ccl.evaluation.scoring import FRAME, OVERLAPS, upsample
from ccl.evaluation.tally import Tally
from ccl.files import atomic, write_text
from ccl.models.saved import TrainedModel
from ccl.recipes import flatten
from ccl.report import overlays
from ccl.report.plots import line_chart
from ccl.results import METRICS, metric_rows, plain

Rows = Sequence[dict[str, Any]]

LOSS_TERMS = ("loss", "original", "foreground", "counterfactual", "decouple")


def write_report(
    out: Path,
    results: dict[str, Any],
    evaluation: Evaluation,
    model: TrainedModel,
    steps: Rows = (),
    epochs: Rows = (),
) -> None:
    """`steps` and `epochs` are a training run's logged losses and validation results."""
    names = dict(zip(model.classes, model.names, strict=True))
    cases = [(case.row, _panels(case, evaluation)) for case in reversed(evaluation.cases)]
    with atomic(out / "examples.png") as partial:
        overlays.sheet(list(zip(*(panels[:2] for _, panels in cases), strict=True))).save(partial, "PNG")
    figures = [(row, jpeg_url(overlays.sheet([panels]))) for row, panels in cases]
    middle = (len(figures) + 1) // 2
    tally = evaluation.tally
    per_class = [key for key in ("top1_cls", "top1_loc", "gt_known") if key in tally.tried]
    page = render(
        "page.html",
        title=out.resolve().name,
        results=results,
        tables=[(part, metric_rows(part)) for part in (results, results.get("crop")) if part],
        charts=[data_url("image/svg+xml", chart) for chart in _charts(tally, steps, epochs)],
        galleries={"Best cases": figures[:middle], "Worst cases": figures[middle:][::-1]},
        split_maps=model.network.extractor is not None,
        names=names,
        class_columns=[METRICS[key] for key in per_class],
        classes=[
            (names[name], count, [_share(tally, key, name) for key in per_class])
            for name, count in sorted(tally.tried["top1_cls"].items())
        ],
        settings={} if model.titles else flatten(model.config.model_dump()),
    )
    write_text(out / "report.html", page)


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["plain"] = plain
    return environment.get_template(template).render(values)


def _panels(case: Case, evaluation: Evaluation) -> list[Image.Image]:
    """The photo with its boxes, then the heatmap and its parts."""
    split, rules = evaluation.split, evaluation.tally.rules
    sample = split[case.position]
    photo = view(decode(read_sample(split.root, sample)), rules.window, FRAME)
    boxed = overlays.with_boxes(photo, boxes_in_view(sample, rules.window, FRAME), overlays.TRUE)
    maps = upsample(torch.from_numpy(case.maps), replace(rules, backend="torch")).numpy()
    return [overlays.with_boxes(boxed, [case.row["box"]], overlays.PREDICTED)] + [
        overlays.with_heatmap(photo, scores) for scores in maps
    ]


def _charts(tally: Tally, steps: Rows, epochs: Rows) -> list[bytes]:
    charts = []
    if steps:
        charts.append(
            line_chart(series(steps, "step", {term: term for term in LOSS_TERMS}), "step", "loss", log=True)
        )
    if epochs:
        shown = {key: METRICS[key] for key in ("top1_cls", "max_box_acc", "max_box_acc_v2", "pxap")}
        charts.append(line_chart(series(epochs, "epoch", shown), "epoch", "on validation images, %"))
    curves = {}
    if tally.with_boxes:
        curves = {f"any contour, IoU {iou / 100}": tally.curve(iou, any_contour=True) for iou in OVERLAPS}
        curves["largest contour, IoU 0.5"] = tally.curve(50, any_contour=False)
    if tally.pixels.any():
        curves["pixel F1"] = tally.pixel_f1()
    if curves:
        lines = {name: (tally.rules.thresholds, curve) for name, curve in curves.items()}
        charts.append(line_chart(lines, "threshold", "accuracy, %", mark=tally.rules.threshold))
    return charts


def series(rows: Rows, x: str, names: dict[str, str]) -> dict[str, tuple[list, list]]:
    present = {key: name for key, name in names.items() if all(key in row for row in rows)}
    return {name: ([row[x] for row in rows], [row[key] for row in rows]) for key, name in present.items()}


def _share(tally: Tally, metric: str, name: str) -> str:
    tried = tally.tried[metric][name]
    return f"{100 * tally.right[metric][name] / tried:.1f}" if tried else ""


def jpeg_url(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=88)
    return data_url("image/jpeg", encoded.getvalue())


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
