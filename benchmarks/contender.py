"""A training process that is warmed up, frozen, and then timed while it has the machine to itself."""

import json
import math
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

PATIENCE = 900  # seconds


class Contender:
    """`command` must append rows with `step`, `loss` and `images_per_second` to `out`/metrics.jsonl."""

    def __init__(self, command: list[Any], out: Path, environment: dict[str, str] | None = None) -> None:
        self.metrics, self.log = out / "metrics.jsonl", out.with_name(f"{out.name}.log")
        self.started = time.monotonic()
        self.start_up: float | None = None  # seconds to its second row
        with self.log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=os.environ | (environment or {})
            )

    def freeze_if_warm(self) -> bool:
        if self.start_up is None and len(self._rows()) >= 2:
            self.start_up = time.monotonic() - self.started
            self._each("suspend")
        return self.start_up is not None

    def time(self, skip: int, rows: int, seconds: float) -> dict[str, float]:
        """Skip rows until the batches that were loaded ahead are used up, then take the median of the next."""
        first = len(self._rows()) + skip
        self._each("resume")
        while len(self._rows()) < first:
            time.sleep(0.05)
        time.sleep(seconds)
        while len(timed := self._rows()[first:]) < rows:
            time.sleep(0.05)
        self.end()
        assert all(math.isfinite(row["loss"]) for row in timed), timed
        speeds = np.quantile([row["images_per_second"] for row in timed], [0.5, 0.2, 0.8])
        result = dict(zip(("images_per_s", "p20", "p80"), speeds, strict=True))
        return result | {
            key: float(np.median([row[key] for row in timed]))
            for key in ("data_wait", "gpu_memory_mb")
            if key in timed[0]
        }

    def end(self) -> None:
        self._each("kill")
        self.process.wait()

    def _rows(self) -> list[dict[str, Any]]:
        if self.process.poll() is not None or time.monotonic() - self.started > PATIENCE:
            raise RuntimeError(f"{self.process.args} ended or hangs:\n{self.log.read_text()[-3000:]}")
        lines = self.metrics.read_text().splitlines() if self.metrics.exists() else []
        return [json.loads(line) for line in lines if line.endswith("}")]

    def _each(self, action: str) -> None:
        if self.process.poll() is None:
            top = psutil.Process(self.process.pid)
            for process in [top, *top.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, action)()
