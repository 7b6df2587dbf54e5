"""The run folder: held by one job at a time, and only ever continued with the settings that it began with."""

import importlib.metadata
import platform
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

import ccl
from ccl.config import Section
from ccl.errors import UserError
from ccl.files import make_folder, write_text
from ccl.recipes import ALBUM_MARK, RECORD, flatten, is_for_albums, load_recipe, read_yaml
from ccl.results import RESULTS
from ccl.training.checkpoints import saved_in
from ccl.world import World

CONFIG = "config.yaml"
SHARING_WAIT = 10.0  # seconds that a network file system may take to show a new file

# These leave the weights as they would have been, up to rounding, so a resumed run may change them.
FREE_TO_CHANGE = (
    "train.max_steps", "train.zero_stage", "train.compile", "train.cuda_graph", "train.timeout",
    "train.checkpoint_every", "train.keep_checkpoints", "train.log_every", "loss.backend",
    "loader.backend", "loader.workers", "loader.max_bad_share", "eval.batch_size", "eval.backend",
    "features.loader", "features.workers", "features.batch_size",
)  # fmt: skip


def earlier_record(out: Path, config: Section) -> dict[str, Any] | None:
    """What config.yaml says about the run in `out`, or None if there is no work there to continue."""
    stored = [name for name in (RESULTS, "model.safetensors") if (out / name).exists()]
    if not saved_in(out / "checkpoints"):
        if stored:
            raise UserError(
                f"--out: {out} holds {stored[0]} but no checkpoint to continue from: choose another folder"
            )
        if (out / CONFIG).exists() and RECORD not in read_yaml(out / CONFIG):
            raise UserError(f"--out: {out} holds a {CONFIG} that is not a run's: choose another folder")
        return None
    if (albums := is_for_albums(out / CONFIG)) != hasattr(config, ALBUM_MARK):
        raise UserError(
            f"--out: {out} holds a run on {'albums' if albums else 'images'}: choose another folder"
        )
    record = read_yaml(out / CONFIG).get(RECORD, {})
    before, now = (
        flatten(settings.model_dump()) for settings in (load_recipe(out / CONFIG, kind=type(config)), config)
    )
    changes = [
        f"{key} was {before[key]}, now {now[key]}"
        for key in now
        if before[key] != now[key] and key not in FREE_TO_CHANGE
    ]
    if changes:
        raise UserError(
            f"--out: {out} holds a run with other settings ({'; '.join(changes)}): choose another folder"
        )
    return record


@contextmanager
def claim(out: Path, world: World) -> Iterator[None]:
    """Lock the folder, and check that every rank sees the same one. A job that dies frees its lock."""
    lock = FileLock(out / "checkpoints" / ".lock", blocking=False)

    def acquire() -> str:
        make_folder(out / "checkpoints")
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(f"--out: {out} is in use by another job") from error
        for partial in (out / "checkpoints").glob(".*.partial"):
            partial.unlink()
        return f".job-{uuid.uuid4().hex}"

    token = out / world.on_first(acquire)
    try:
        if world.size > 1:
            _check_shared(token, world)
        yield
    finally:
        lock.release()


def write_config(out: Path, config: Section, record: dict[str, Any]) -> None:
    """The file is a recipe too: `--recipe RUN/config.yaml` repeats the run."""
    write_text(
        out / CONFIG,
        yaml.safe_dump(config.model_dump() | {RECORD: record | {"versions": versions()}}, sort_keys=False),
    )


def versions() -> dict[str, str]:
    found = {"ccl": ccl.__version__, "python": platform.python_version()}
    for name in ("torch", "torchvision", "triton", "deepspeed", "nvidia-dali-cuda120", "timm", "ray"):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _check_shared(token: Path, world: World) -> None:
    world.on_first(lambda: write_text(token, ""))
    deadline = time.monotonic() + SHARING_WAIT
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = world.gather(token.exists())
    if world.first:
        token.unlink()
    if not all(seen):
        raise UserError(
            f"--out: rank {seen.index(False)} cannot see {token.parent}: put it on a shared file system"
        )
