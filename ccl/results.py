"""results.json, and the same as a table in the terminal."""

import os
import statistics
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from ccl.console import console
from ccl.files import write_json

RESULTS = "results.json"
PER_IMAGE = "per_image.jsonl"
FORMAT_VERSION = 1
MOST_ROWS = 30  # of a list in the terminal

METRICS = {
    "top1_cls": "Top-1 Cls",
    "top5_cls": "Top-5 Cls",
    "top1_loc": "Top-1 Loc",
    "top5_loc": "Top-5 Loc",
    "gt_known": "GT-known",
    "max_box_acc": "MaxBoxAcc",
    "max_box_acc_v2": "MaxBoxAccV2",
    "pxap": "PxAP",
    "centre_box": "Centre box",
    "outside_share": "Outside share",
    "swapped_cls": "Swapped Cls",
    "accuracy": "Accuracy",
    "any_label_accuracy": "Any-label accuracy",
    "mean_precision": "Mean P@K%",
}
METRICS_AT = {"precision_at": "P@{}%", "map_at": "MAP@{}%"}  # each has a value for several K


def publish(
    results: dict[str, Any], out: Path | None, columns: Collection[str] = (), hidden: Collection[str] = ()
) -> dict[str, Any]:
    """On the first rank: write `out`/results.json, and print all but its `hidden` keys.

    Of its lists, only `columns` are shown, if given.
    """
    if os.environ.get("RANK", "0") == "0":
        if out:
            write_json(out / RESULTS, results | {"format_version": FORMAT_VERSION})
        _show({key: value for key, value in results.items() if key not in hidden}, columns)
    return results


def spread(values: list[float]) -> dict[str, Any]:
    """Of one metric over several runs."""
    deviation = {"sd": statistics.stdev(values)} if len(values) > 1 else {}
    return {"mean": statistics.mean(values)} | deviation | {"values": values}


def metric_rows(results: dict[str, Any], digits: int = 2) -> list[tuple[str, str, str]]:
    """Name, value and 95% interval of each metric present; for a mean of runs, its standard deviation."""
    spans = {name: "{:.1f} to {:.1f}".format(*span) for name, span in _by_name(results.get("intervals", {}))}
    spans |= {
        name: f"{found['sd']:.{digits}f}"
        for name, found in _by_name(results.get("spread", {}))
        if "sd" in found
    }
    return [(name, f"{value:.{digits}f}", spans.get(name, "")) for name, value in _by_name(results)]


def _by_name(values: dict[str, Any]) -> list[tuple[str, Any]]:
    named = [(name, values[key]) for key, name in METRICS.items() if key in values]
    return named + [
        (name.format(k), value)
        for key, name in METRICS_AT.items()
        for k, value in values.get(key, {}).items()
    ]


def plain(value: Any) -> str:
    """A value for people. Control characters in a user's text are shown, not obeyed."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {plain(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(plain, value[:MOST_ROWS])) + ", ..." * (len(value) > MOST_ROWS)
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _show(results: dict[str, Any], columns: Collection[str], title: str = "") -> None:
    screen = console()
    facts = Table(box=None, show_header=False, title=title or None, title_justify="left")
    facts.add_column(no_wrap=True)
    facts.add_column(overflow="fold")
    nested = {
        key: value
        for key, value in results.items()
        if isinstance(value, dict) and value.keys() & {"protocol", "split"}
    }
    listed = {
        key: rows
        for key, rows in results.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    }
    for key, value in results.items():
        if key not in (*METRICS, *METRICS_AT, *nested, *listed, "intervals", "spread") and value != []:
            facts.add_row(key, Text(plain(value)))
    if facts.row_count:
        screen.print(facts)
    if rows := metric_rows(results):
        screen.print(
            text_table(["", "%", "standard deviation" if "spread" in results else "95% interval"], rows)
        )
    for items in listed.values():
        header = [key for key in items[0] if key in columns or not columns]
        screen.print(
            text_table(header, [[item.get(key, "") for key in header] for item in items[:MOST_ROWS]])
        )
        if len(items) > MOST_ROWS:
            screen.print(f"... and {len(items) - MOST_ROWS:,} more in {RESULTS}")
    for key, inner in nested.items():
        _show(inner, columns, key)


def text_table(header: list[str], rows: list[Any]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    return table
