"""metrics.jsonl, validation.jsonl and TensorBoard events. Losses stay on the device until a row is due."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ccl.errors import CclError
from ccl.files import write_text
from ccl.world import World

STEPS, EPOCHS = "metrics.jsonl", "validation.jsonl"


class Log:
    """Rows after `step` are from work that was lost, and are dropped."""

    def __init__(self, out: Path, step: int, world: World) -> None:
        self.out, self.world, self.step = out, world, step
        self.pending: list[Tensor] = []
        self.names: list[str] = []
        self.board: Any = None
        if world.first:
            from torch.utils.tensorboard import SummaryWriter

            for name in (name for name in (STEPS, EPOCHS) if (out / name).exists()):
                write_text(
                    out / name,
                    "".join(json.dumps(row) + "\n" for row in self.rows(name) if row["step"] <= step),
                )
            with self._writing():
                self.board = SummaryWriter(str(out / "tensorboard"), purge_step=step + 1)
        self.restart_clock()

    def restart_clock(self) -> None:
        self.since, self.waited = time.perf_counter(), 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waited += time.perf_counter() - start

    def add(self, terms: dict[str, Tensor]) -> None:
        self.names = list(terms)
        self.pending.append(torch.stack([term.detach() for term in terms.values()]))

    def flush(self, step: int, batch: int, **facts: float) -> float:
        """Write the mean of each term since the last row, and return the loss. A non-finite one ends the run."""
        losses = torch.stack(self.pending).cpu().view(step - self.step, -1, len(self.names)).mean(1)
        if not (finite := losses.isfinite().all(1)).all():
            first = self.step + 1 + int(finite.int().argmin())
            raise CclError(
                f"the loss is not finite at step {first}; no checkpoint was overwritten. Try a lower --train.lr"
            )
        elapsed = time.perf_counter() - self.since
        row = {"step": step} | dict(zip(self.names, losses.mean(0).tolist(), strict=True)) | facts
        row |= {"images_per_second": batch * len(losses) / elapsed, "data_wait": self.waited / elapsed}
        if self.world.device.type == "cuda":
            row["gpu_memory_mb"] = torch.cuda.max_memory_reserved() / 2**20
        self.write(STEPS, row)
        self.pending, self.step = [], step
        self.restart_clock()
        return row["loss"]

    def write(self, name: str, row: dict[str, Any]) -> None:
        if self.board is None:
            return
        with self._writing(), (self.out / name).open("a") as file:
            file.write(json.dumps(row) + "\n")
            for key in row.keys() - {"step"}:
                self.board.add_scalar(
                    f"{'train' if name == STEPS else 'validation'}/{key}", row[key], row["step"]
                )

    def rows(self, name: str) -> list[dict[str, Any]]:
        lines = (self.out / name).read_text().splitlines() if (self.out / name).exists() else []
        return [
            json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")
        ]  # a crash can cut one

    def close(self) -> None:
        if self.board is not None:
            with self._writing():
                self.board.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CclError(f"cannot write the logs in {self.out}: {error.strerror}") from error
