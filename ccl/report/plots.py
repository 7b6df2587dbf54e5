"""Line charts, as SVG."""

import io
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure


def line_chart(
    lines: Mapping[str, tuple[Any, Any]],
    x_label: str,
    y_label: str,
    mark: float | None = None,
    log: bool = False,
    mark_label: str = "fixed threshold",
) -> bytes:
    """`lines` maps a name to its x and y values; `mark` is an x to point out."""
    figure = Figure(figsize=(5.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, (x, y) in lines.items():
        axes.plot(x, y, label=name, linewidth=1.4, marker="o" if len(x) < 30 else None, markersize=3)
    if mark is not None:
        axes.axvline(mark, color="grey", linestyle=":", label=mark_label)
    axes.set(xlabel=x_label, ylabel=y_label, yscale="log" if log else "linear")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8, frameon=False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
