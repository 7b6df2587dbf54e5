"""What the user sees in the terminal. Only the first rank speaks."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

PLAIN_INTERVAL = 30.0  # seconds between progress lines where there is no terminal to redraw


def console(stderr: bool = False) -> Console:
    quiet = os.environ.get("RANK", "0") != "0"
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    console(stderr=True).print(message, soft_wrap=True)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """A bar over `total` images, with images/s and time left. Yields `advance(images, note="")`."""
    screen = console(stderr=True)
    columns = TextColumn(title, markup=False), BarColumn(), TextColumn("{task.description}", markup=False)
    started = reported = time.monotonic()
    first = done
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance(images: int, note: str = "") -> None:
            nonlocal done, reported
            done += images
            now = time.monotonic()
            rate = max(done - first, 1) / max(now - started, 1e-9)
            left = timedelta(seconds=round((total - done) / rate))
            status = f"{done / max(total, 1):4.0%}  {rate:,.1f} images/s  {left} left  {note}".rstrip()
            bar.update(task, completed=done, description=status)
            if not screen.is_terminal and now - reported > PLAIN_INTERVAL:
                reported = now
                say(f"{title} {status}")

        yield advance
