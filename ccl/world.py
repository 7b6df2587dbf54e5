"""The ranks of a job: who they are, what they exchange, and noticing when one has died."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ccl import lifetime
from ccl.errors import CclError, UserError

T = TypeVar("T")

PATIENCE = timedelta(hours=12)  # for a live rank, which may be building the index of a large data set
HEARTBEAT = 0.5  # seconds


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group: the hosts talk through it without waiting for their GPUs

    @property
    def first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and nothing on the others."""
        values = [value] * self.size if self.first else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.control)
        return values

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        votes = torch.tensor([int(flag)])
        dist.all_reduce(votes, group=self.control)
        return bool(votes)

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank alone. Every rank gets its result, or its error."""
        outcome: Any = None
        if self.first:
            try:
                outcome = work()
            except CclError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, CclError):
            raise outcome
        return outcome

    def concatenate(self, rows: Tensor) -> Tensor:
        """Every rank's rows, for a loss that every rank then computes in full. Gradients flow back."""
        return _Concatenate.apply(rows, self) if self.size > 1 else rows

    def average_(self, tensors: list[Tensor]) -> None:
        if self.size > 1 and tensors:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) / self.size
            dist.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, world: World) -> Tensor:
        ctx.world = world
        parts = rows.new_empty((world.size, *rows.shape))
        dist.all_gather(list(parts), rows.contiguous())
        return parts.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # All ranks hold the same loss, so the sum of their gradients needs no exchange.
        return grad.chunk(ctx.world.size)[ctx.world.rank] * ctx.world.size, None


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1))


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"this node has {torch.cuda.device_count()} GPU(s), too few for {index + 1} ranks")
    return torch.device("cuda", index)


@contextmanager
def join_world(timeout: float = 60) -> Iterator[World]:
    """This process as a rank of the job that its launcher describes, or alone.

    If another rank dies, or is silent for `timeout` seconds, this one ends too.
    """
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores_per_rank())
    start_process_group(device)
    world = World(
        device, dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=PATIENCE)
    )
    done = threading.Event()
    pulse = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    heartbeat = threading.Thread(target=_beat, args=(pulse, done), daemon=True)
    heartbeat.start()
    try:
        yield world
    except RuntimeError:
        heartbeat.join(4 * HEARTBEAT + lifetime.FIRST_RANK_LEAD)  # if a rank has died, it says so in one line
        raise
    except BaseException:
        _failing.set()
        raise
    done.set()
    heartbeat.join()


def start_process_group(device: torch.device) -> None:
    """PyTorch's default group. One rank needs no rendezvous port, and one node needs only loopback."""
    if dist.is_initialized():
        return
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    if alone or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if alone or name not in os.environ:
                os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    meeting: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if alone else {}
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **meeting)
    atexit.register(dist.destroy_process_group)


_failing = threading.Event()  # this rank has an error of its own to report


def _beat(group: Any, done: threading.Event) -> None:
    """Runs until every rank is done. The main thread may be stuck in a collective, so a failure exits at once."""
    try:
        while True:
            finished = torch.tensor([int(done.is_set())])
            dist.all_reduce(finished, dist.ReduceOp.MIN, group=group)
            if finished:
                return
            time.sleep(HEARTBEAT)
    except RuntimeError:
        if not _failing.is_set():
            os._exit(
                lifetime.report(CclError("another rank has died or stopped answering, so this one stops too"))
            )
