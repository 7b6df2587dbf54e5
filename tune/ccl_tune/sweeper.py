"""Ends a private Ray's processes and removes its folder, even if the search is killed.

Ray's agents would stay for minutes, trying to report the death of the rest.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # psutil also raises this for an id that has been reused
            process.kill()


@contextmanager
def swept_if_killed(folder: Path, processes: Iterable[psutil.Process]) -> Iterator[None]:
    """A small process waits on a pipe that only this one's death closes."""
    arguments = [sys.executable, "-P", __file__, str(folder), *(str(process.pid) for process in processes)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, start_new_session=True) as sweeper:
        try:
            yield
        finally:
            sweeper.kill()


def _sweep(folder: str, *ids: str) -> None:
    processes = [process for process in psutil.process_iter() if str(process.pid) in ids]
    sys.stdin.read()
    kill(processes)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _sweep(*sys.argv[1:])
