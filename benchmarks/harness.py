"""Timing and result rows, shared by every benchmark."""

import csv
import datetime
import importlib.metadata
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import cpuinfo
import numpy as np
import torch
from rich.console import Console
from rich.table import Table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RESULTS = Path(os.environ.get("CCL_BENCH_RESULTS", Path(__file__).parent / "results"))


def measure(run: Callable[[], object], seconds: float = 0.3, warmup: int = 2) -> dict[str, float]:
    """Wall time of `run` in ms (median, 20% and 80% quantiles), and on a GPU the memory that it adds."""
    on_gpu = DEVICE.type == "cuda"
    synchronize = torch.cuda.synchronize if on_gpu else lambda: None
    for _ in range(warmup):
        run()
    synchronize()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        synchronize()
        times.append(time.perf_counter() - start)
    row = dict(zip(("ms", "ms_p20", "ms_p80"), 1e3 * np.quantile(times, [0.5, 0.2, 0.8]), strict=True))
    if on_gpu:
        row["peak_mb"] = (torch.cuda.max_memory_allocated() - held) / 2**20
    return row


def save(subject: str, rows: list[dict[str, object]]) -> None:
    """Print `rows` and write them, with hardware and versions, to results/<subject>.<cpu or card>.csv."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    rows = [{k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()} for row in rows]
    table = Table(*columns, title=subject, box=None)
    for row in rows:
        table.add_row(*(str(row.get(column, "")) for column in columns))
    Console(width=200).print(table)

    if DEVICE.type == "cuda":
        hardware = torch.cuda.get_device_name()
        tag = re.sub(r"\W+", "-", hardware.removeprefix("NVIDIA ")).lower()
    else:
        hardware, tag = f"{cpuinfo.get_cpu_info()['brand_raw']}, {os.cpu_count()} cores", "cpu"
    context = {"hardware": hardware, "date": datetime.date.today().isoformat()}
    context |= {name: importlib.metadata.version(name) for name in ("torch", "triton")}
    RESULTS.mkdir(parents=True, exist_ok=True)
    with (RESULTS / f"{subject}.{tag}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*columns, *context], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | context for row in rows)
