"""`train` an epoch at a time, in this process or on several ranks, so that it can be stopped between two."""

import gc
import importlib
import os
import queue
import socket
import threading
from collections.abc import Mapping
from typing import Any

import psutil
import ray

from ccl_tune.cluster import Resources
from ccl_tune.jobs import Job
from ccl_tune.subjects import subject_of

Progress = tuple[bool, dict[str, Any]]  # whether the training has finished, and its validation results


def node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def take_resources(resources: Resources, variables: Mapping[str, str]) -> None:
    """Keep this process to its share of the node. It must come before PyTorch is imported."""
    os.environ.update(variables)
    os.environ["OMP_NUM_THREADS"] = str(resources.cpus)
    os.environ["LOCAL_WORLD_SIZE"] = str(
        max(1, (psutil.cpu_count() or 1) // resources.cpus)
    )  # sizes the loader
    if not resources.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


class _AbandonedError(Exception):
    """Unwinds a training that was stopped."""


class Rank:
    """One rank's `train`, in a thread that waits after each epoch."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.events: queue.SimpleQueue[Progress | BaseException] = queue.SimpleQueue()
        self.go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._train, daemon=True)

    def advance(self) -> Progress:
        if self.thread.ident is None:
            self.thread.start()
        else:
            self.go_on.put(True)
        if isinstance(event := self.events.get(), BaseException):
            raise event
        return event

    def close(self) -> None:
        import torch

        self.go_on.put(False)
        self.thread.join()
        gc.collect()  # an engine is full of cycles, and would keep its memory through the next job
        torch.cuda.empty_cache()

    def _train(self) -> None:
        try:
            job, subject = self.job, subject_of(self.job.config)
            train = importlib.import_module(subject.training).train
            results = train(job.config, job.data, job.run, score_test=False, on_validation=self._pause)
            self.events.put((True, {key: results[key] for key in subject.objectives if key in results}))
        except _AbandonedError:
            pass
        except BaseException as error:
            self.events.put(error)

    def _pause(self, row: dict[str, Any]) -> None:
        self.events.put((False, row))
        if not self.go_on.get():
            raise _AbandonedError


class _RemoteRank(Rank):
    def locate(self) -> tuple[str, str, int]:
        """This rank's node, its address, and a port there that it holds from now on."""
        address = ray.util.get_node_ip_address()
        self.listener = socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
        return node_id(), address, self.listener.getsockname()[1]

    def join(self, resources: Resources, variables: Mapping[str, str]) -> None:
        """The first rank hosts the rendezvous on its socket. PyTorch's own would listen on every interface."""
        take_resources(resources, variables)
        from torch.distributed import TCPStore

        if variables["RANK"] == "0":
            address, port = self.listener.getsockname()[:2]
            self.store = TCPStore(
                address,
                port,
                is_master=True,
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=self.listener.detach(),
            )
        self.listener.close()


class RankGroup:
    """A training's ranks, as plain actors in its trial's placement group. Ray Train's would outlive a stop."""

    def __init__(self, job: Job, resources: Resources, variables: Mapping[str, str]) -> None:
        actor: Any = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)(_RemoteRank)
        self.ranks = [actor.remote(job) for _ in range(resources.ranks)]
        places = ray.get([rank.locate.remote() for rank in self.ranks])
        self.nodes = [node for node, _, _ in places]
        _, address, self.port = places[0]
        # Ray shows each rank only its own GPU, so every local rank is 0.
        shared = {
            "WORLD_SIZE": resources.ranks,
            "LOCAL_RANK": 0,
            "MASTER_ADDR": address,
            "MASTER_PORT": self.port,
        }
        launch = {**variables} | {name: str(value) for name, value in shared.items()}
        ray.get([rank.join.remote(resources, launch | {"RANK": str(i)}) for i, rank in enumerate(self.ranks)])

    def advance(self) -> Progress:
        return ray.get([rank.advance.remote() for rank in self.ranks])[0]

    def close(self) -> None:
        for rank in self.ranks:
            ray.kill(rank)
