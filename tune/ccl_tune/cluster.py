"""Joining a Ray cluster, or starting a private one that stays on loopback; and what a trial takes of it.

Ray reads some of its switches when it is imported, so this module imports it late.
"""

import logging
import math
import os
import re
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from ccl.errors import UserError
from ccl_tune.sweeper import kill, swept_if_killed

LOOPBACK = "127.0.0.1"
OBJECT_STORE = 100 * 2**20  # bytes; only settings and scores pass through it
LONGEST_TEMP = 24  # characters of a folder below which the paths of Ray's sockets still fit
CONNECT_WAIT = 10.0  # seconds


@dataclass(frozen=True)
class Resources:
    ranks: int  # of a training; every other job has one
    cpus: int  # per rank
    gpus: float
    slots: int  # how many ranks the cluster holds at once

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a while. Whatever else is set meanwhile is undone too."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


@contextmanager
def isolated() -> Iterator[Path]:
    """Inside, a Ray that starts contacts nothing and listens on loopback only. Yields a folder for its files.

    Even with usage statistics off, Ray asks the cloud metadata addresses unless its HOME holds a cluster's
    config, and finds a routable address through a public DNS server unless its cluster mode is off.
    """
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= LONGEST_TEMP else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ccl-", dir=parent, ignore_cleanup_errors=True) as folder:
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}\n")
        token = Path(folder) / ".ray" / "auth_token"  # Ray would make its own, with a line in our output
        token.parent.mkdir(0o700)
        token.touch(0o600)
        token.write_text(secrets.token_hex())
        switches = {
            "HOME": folder,
            "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` puts packages under the real HOME
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too
        }
        with environment(switches):
            from ray._private import ray_constants

            # The caller may have imported Ray already, with the switch above unset.
            before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
            try:
                yield Path(folder)
            finally:
                ray_constants.ENABLE_RAY_CLUSTER = before


@contextmanager
def private_ray(cpus: int | None) -> Iterator[None]:
    """A Ray on this machine, none of whose processes is left afterwards."""
    with isolated() as folder:
        import ray

        others = _descendants()
        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                _node_ip_address=LOOPBACK,
                object_store_memory=OBJECT_STORE,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
            with swept_if_killed(folder, _descendants() - others):
                yield
        finally:
            started = _descendants() - others
            ray.shutdown()
            kill(started)


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    with environment({"RAY_USAGE_STATS_ENABLED": "0"}):
        import ray

        try:
            if address != "auto":  # Ray itself would go on trying for minutes
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), CONNECT_WAIT).close()
            ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
        except (OSError, OverflowError, RuntimeError) as error:
            raise UserError(f"--address: cannot join {address}: {' '.join(str(error).split())}") from error
        try:
            yield
        finally:
            ray.shutdown()


def check_request(address: str | None, cpus: int | None, ranks: int, gpus: float | None) -> None:
    """What can be refused without asking the cluster."""
    if "WORLD_SIZE" in os.environ:
        raise UserError("`ccl tune` starts its own ranks: run it without a launcher, and pass --ranks")
    if address not in (None, "auto") and not re.fullmatch(r"[^/\s]+:\d{1,5}", str(address)):
        raise UserError(f"--address takes the head node's HOST:PORT, or auto, not {address!r}")
    if address and cpus:
        raise UserError("--cpus limits a private Ray, and a cluster has its own limits: leave it out")
    if gpus is not None and not (gpus == 0 or 0.01 <= gpus <= 1):
        raise UserError(
            f"--gpus_per_rank must be 0, or from 0.01 to 1, not {gpus}; for more GPUs, raise --ranks"
        )
    if ranks > 1 and gpus not in (None, 0, 1):
        raise UserError("the ranks of a training cannot share a GPU: pass --gpus_per_rank 1, or --ranks 1")


def share_out(ranks: int, cpus: int | None, gpus: float | None) -> Resources:
    """Fill in the defaults from the cluster, and refuse a training that would wait for ever."""
    import ray

    nodes = [
        (node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))
        for node in ray.nodes()
        if node["Alive"]
    ]
    if gpus is None:
        gpus = float(any(cards for _, cards in nodes))
    by_gpu = [cards * int(1 / gpus) if gpus else math.inf for _, cards in nodes]
    if cpus is None:
        shares = [cores // fit for (cores, _), fit in zip(nodes, by_gpu, strict=True) if fit]
        cpus = max(1, int(min(shares, default=1)))
    slots = int(sum(min(cores // cpus, fit) for (cores, _), fit in zip(nodes, by_gpu, strict=True)))
    if slots < ranks:
        cores, cards = (sum(column) for column in zip(*nodes, strict=True))
        raise UserError(
            f"{ranks} rank(s) of {cpus} CPU(s) and {gpus:g} GPU do not fit Ray's {cores:g} CPU(s) and {cards:g} "
            "GPU(s): lower --ranks, --cpus_per_rank or --gpus_per_rank"
        )
    return Resources(ranks, cpus, gpus, slots)


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))
