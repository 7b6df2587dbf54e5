"""What the driver hands to a worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ccl_tune.subjects import AnyConfig


@dataclass(frozen=True)
class Job:
    """`train` makes the model in `run`, `score` is one trial of it, and `test` saves and tests the winner."""

    kind: Literal["train", "score", "test"]
    name: str
    config: AnyConfig
    adapt: Literal["ccl", "tent"] | None
    data: Path
    out: Path  # the search's folder
    run: Path

    @property
    def error_file(self) -> Path:
        return self.out / "errors" / f"{self.name}.txt"
