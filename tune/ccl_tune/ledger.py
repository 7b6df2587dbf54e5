"""search.json: all that a search has done, and all that resuming it needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from ccl.errors import UserError
from ccl.files import read_text, write_text
from ccl.results import plain
from ccl_tune.space import Settings

LEDGER = "search.json"
LOCK = ".lock"


class Record(BaseModel):
    """One piece of work, which one Tune trial carries out."""

    name: str
    settings: Settings = {}
    status: Literal["open", "done", "stopped", "failed"] = "open"
    results: dict[str, Any] = {}
    cause: str = ""  # of a failure
    nodes: list[str] = []  # Ray's id of each rank's node
    port: int | None = None  # where several ranks met
    seconds: float = 0


class Training(Record):
    """Its results are the model's own on the validation images, without adaptation."""

    curve: dict[int, float] = {}  # the objective after each epoch
    trials: list[Record] = []


class Ledger(BaseModel):
    format_version: Literal[1] = 1
    identity: dict[str, Any]
    trainings: list[Training] = []
    test: Record = Record(name="test")

    def records(self) -> list[Record]:
        return [record for training in self.trainings for record in (training, *training.trials)]

    def scored(self) -> list[tuple[Training, Record]]:
        pairs = ((training, trial) for training in self.trainings for trial in training.trials)
        return [(training, trial) for training, trial in pairs if trial.status == "done"]

    def winner(self, objective: str) -> tuple[Training, Record] | None:
        """Of equal scores, the first in the table."""
        return max(self.scored(), key=lambda pair: pair[1].results[objective], default=None)

    def save(self, out: Path) -> None:
        write_text(out / LEDGER, self.model_dump_json(indent=1) + "\n")


@contextmanager
def open_ledger(out: Path, identity: dict[str, Any]) -> Iterator[Ledger]:
    """Hold the folder, and yield the search in it or a new one. A search that dies frees its lock."""
    if not (out / LEDGER).exists() and any(not path.name.startswith(".") for path in out.iterdir()):
        raise UserError(f"--out: {out} holds other files than a search's: choose a new folder")
    lock = FileLock(out / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise UserError(f"--out: {out} is in use by another search") from error
    try:
        yield _read(out, identity) if (out / LEDGER).exists() else Ledger(identity=identity)
    finally:
        lock.release()


def _read(out: Path, now: dict[str, Any]) -> Ledger:
    try:
        ledger = Ledger.model_validate_json(read_text(out / LEDGER))
    except ValidationError as error:
        raise UserError(
            f"--out: {out / LEDGER} is damaged, or not a search's: choose a new folder"
        ) from error
    before = ledger.identity
    if before.get("--data") != now["--data"]:
        raise UserError(f"--out: {out} holds a search on other data: choose a new folder")
    changes = [
        f"{key} was {plain(before[key])}, now {plain(now[key])}"
        for key in now
        if before.get(key, now[key]) != now[key]
    ]
    if changes:
        raise UserError(
            f"--out: {out} holds a search with other settings ({'; '.join(changes)}): choose a new folder"
        )
    return ledger
