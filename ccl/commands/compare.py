"""`ccl compare`: two evaluations of the same images, image by image."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ccl.errors import UserError
from ccl.evaluation import intervals
from ccl.evaluation.tally import outcomes
from ccl.files import json_lines, make_result_folder, read_text
from ccl.results import METRICS, PER_IMAGE, RESULTS, publish


def compare(first: Path, second: Path, out: Path | None = None) -> dict[str, Any]:
    """Differences are second minus first. `changes.jsonl` lists each image on which a metric flipped."""
    (protocol, before), (other_protocol, after) = _read(first), _read(second)
    if protocol != other_protocol:
        raise UserError(f"{first} used the {protocol} protocol and {second} the {other_protocol} protocol")
    if odd := sorted(before.keys() ^ after.keys()):
        raise UserError(f"{first} and {second} scored different images: only one of them has {odd[0]}")
    if out and out.resolve() in (first.resolve(), second.resolve()):
        raise UserError(f"--out: {out} is one of the two evaluations: choose another folder")
    rows = []
    for metric in METRICS:
        pairs = [
            (a[metric], after[name][metric]) for name, a in before.items() if metric in a.keys() & after[name]
        ]
        if pairs:
            rows.append({"metric": metric} | _difference(*np.array(pairs, float).T))
    with json_lines(out and make_result_folder(out) / "changes.jsonl") as write:
        for name, a in before.items():
            flipped = [key for key in a if key != "pxap" and a[key] != after[name].get(key, a[key])]
            if flipped:
                gained = [key for key in flipped if not a[key]]
                write({"image": name, "gained": gained, "lost": [key for key in flipped if a[key]]})
    return publish(
        {"first": str(first), "second": str(second), "images": len(before), "differences": rows}, out
    )


def _difference(before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    change = after - before
    gains, losses = int((change > 0).sum()), int((change < 0).sum())
    return {
        "first": float(before.mean()),
        "second": float(after.mean()),
        "change": float(change.mean()),
        "interval": intervals.of_sums(len(change), change.sum(), change @ change),
        "better": gains,
        "worse": losses,
        "p": intervals.sign_test(gains, losses),
    }


def _read(folder: Path) -> tuple[str, dict[str, dict[str, float]]]:
    """The protocol, and each image's metrics in percent."""
    summary, lines = read_text(folder / RESULTS), read_text(folder / PER_IMAGE).splitlines()
    try:
        images = {}
        for row in map(json.loads, filter(str.strip, lines)):
            images[row["image"]] = {metric: 100.0 * hit for metric, hit in outcomes(row).items()}
            images[row["image"]] |= {"pxap": row["pxap"]} if "pxap" in row else {}
        return json.loads(summary)["protocol"], images
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{folder} does not hold the whole results of `ccl train`, `evaluate` or `score`"
        ) from error
