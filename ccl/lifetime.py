"""How a rank ends: on a signal, with its launcher, or with an error. Light enough to load before torch."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ccl.errors import CclError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
GRACE = 30.0  # seconds that an orphaned rank gets for saving
FIRST_RANK_LEAD = 4.0  # seconds; a launcher ends every rank soon after one has failed


@contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """Inside, a stop signal only sets the event, so that the caller can save first."""
    asked = threading.Event()
    handled = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda *_: asked.set()) for number in handled}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def end_with_launcher() -> None:
    """Treat the launcher's death as SIGTERM. DeepSpeed's has two layers, and the outer passes on few signals."""
    launchers = psutil.Process().parents()[:2]
    commands = [launcher.as_dict(["cmdline"], ad_value=[])["cmdline"] for launcher in launchers]
    if not all("deepspeed" in " ".join(command) for command in commands):
        del launchers[1:]

    def watch() -> None:
        try:
            while all(
                launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE for launcher in launchers
            ):
                time.sleep(0.5)
        except psutil.NoSuchProcess:
            pass
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def report(error: CclError) -> int:
    """Print the error once on each node, and return the exit status.

    Most errors strike every rank alike, so the others wait: they speak only if the first has not ended the job.
    """
    rank = ""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(FIRST_RANK_LEAD)
        rank = f"rank {os.environ.get('RANK')}: "
    print(f"ccl: {rank}{error}", file=sys.stderr, flush=True)
    return error.status
