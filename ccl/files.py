"""Writing files so that a crash or a full disk leaves the earlier ones whole."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from ccl.errors import CclError, UserError


@contextmanager
def atomic(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once it is written and, with `sync`, on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        if sync:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise CclError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


@contextmanager
def json_lines(path: Path | None) -> Iterator[Callable[[Any], object]]:
    """Yield `write(row)`. The file appears when it is whole; without a path the rows are dropped."""
    if path is None:
        yield lambda row: None
        return
    with atomic(path) as partial, partial.open("w") as file:
        yield lambda row: file.write(json.dumps(row) + "\n")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def make_folder(path: Path, flag: str = "--out") -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{flag}: cannot create the folder {path}: {error.strerror}") from error
    if not os.access(path, os.W_OK):
        raise UserError(f"{flag}: cannot write to {path}: choose another folder")
    return path


def refuse_inside(out: Path, data: Path) -> None:
    """Pictures written among the data would later be read as a class, or as images of one."""
    if out.resolve().is_relative_to(data.resolve()):
        raise UserError(f"--out: {out} lies inside the data, {data}: choose a folder outside it")


def make_result_folder(path: Path, data: Path | None = None) -> Path:
    """The --out of any command but training, which must not replace a run's own results."""
    if data:
        refuse_inside(path, data)
    if (path / "checkpoints").is_dir():
        raise UserError(f"--out: {path} holds a training run: choose another folder, such as {path / 'more'}")
    return make_folder(path)


def stays_inside(name: str) -> bool:
    """Whether joining `name` to a folder gives a path below that folder."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and "\0" not in name
