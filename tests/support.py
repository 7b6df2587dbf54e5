"""What several test files share: tiny runs, in this process and in real ones."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from ccl.data.loader import dali_installed
from ccl.recipes import load_recipe
from ccl.training import job

ROOT = Path(__file__).parents[1]
TINY = {
    "model.image_size": 32,
    "train.batch_size": 12,
    "train.epochs": 2,
    "train.log_every": 1,
    "loader.workers": 0,
}
GATED = {
    "model.backbone": "test_vit",
    "model.frozen": True,
    "model.extractor": "gate",
    "loss.bank": 30,
    "loader.augment": "none",
    "eval.map_source": "gate",
    "eval.batch_size": 8,
}

needs_dali = pytest.mark.skipif(not dali_installed(), reason="DALI is not installed")


def train(data, out, settings=None):
    """Five steps an epoch on the `scenes` fixture."""
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    return job.train(load_recipe("demo", TINY | (settings or {})), data, out)


def flags(data, out, settings=None):
    pairs = {"recipe": "demo", "data": data, "out": out} | TINY | (settings or {})
    return [text for key, value in pairs.items() for text in (f"--{key}", str(value))]


def rows(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def losses(run):
    return [row["loss"] for row in rows(run / "metrics.jsonl")]


def same_weights(first, second):
    a, b = (load_file(run / "model.safetensors") for run in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(*options, port=None):
    address = ["--master_addr", "127.0.0.1", "--master_port", str(port or free_port())]
    return [sys.executable, str(Path(sys.executable).with_name("deepspeed")), *address, *map(str, options)]


class Job:
    """A process on the CPU, and everything that it starts."""

    def __init__(self, arguments, log, environment=None):
        settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
                stdout=file,
                stderr=file,
                cwd=ROOT,
                env=os.environ | settings | (environment or {}),
                start_new_session=True,
            )
        self.known = {psutil.Process(self.process.pid)}

    @property
    def output(self):
        return self.log.read_text()

    def alive(self):
        """Its processes that still run, orphans included."""
        self.process.poll()
        running = []
        for process in list(self.known):
            with suppress(psutil.NoSuchProcess):
                self.known |= set(process.children(recursive=True))
        for process in self.known:
            with suppress(psutil.NoSuchProcess):
                running += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return running

    def ranks(self):
        return sorted(
            (p for p in self.alive() if "--local_rank=" in " ".join(p.cmdline())), key=lambda p: p.pid
        )

    def wait_for(self, condition, seconds=300, pause=0.05):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline and (self.alive() or condition()), self.output
            time.sleep(pause)

    def finish(self, seconds=400):
        """Wait until nothing of it is left, and return the exit status."""
        self.wait_for(lambda: not self.alive(), seconds, pause=0.3)
        return self.process.wait()

    def kill(self):
        for process in self.alive():
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def started(arguments, log, environment=None):
    job = Job(arguments, log, environment)
    try:
        yield job
    finally:
        job.kill()
        job.process.wait()


def succeed(arguments, log, environment=None):
    with started(arguments, log, environment) as job:
        assert job.finish() == 0, job.output
    return job.output
