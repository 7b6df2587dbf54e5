"""Real processes that are killed, signalled, or run out of disk."""

import ipaddress
import os
import random
import signal
import sys
import time

import psutil
import pytest

from tests.support import (
    flags,
    free_port,
    launcher,
    losses,
    needs_dali,
    rows,
    same_weights,
    started,
    succeed,
    train,
)

pytestmark = pytest.mark.cpu

CCL_TRAIN = [sys.executable, "-m", "ccl", "train"]
ENDLESS = {"train.epochs": 100_000, "eval.holdout": 0}


def step(run):
    logged = rows(run / "metrics.jsonl")
    return logged[-1]["step"] if logged else 0


def saved_step(run):
    return max(int(path.stem[5:]) for path in run.glob("checkpoints/step-*.safetensors"))


@pytest.mark.parametrize("loader", ["torch", pytest.param("dali", marks=needs_dali)])
def test_killed_at_random_moments_it_ends_with_the_same_weights(scenes, tmp_path, loader):
    settings = {
        "loader.backend": loader,
        "loader.augment": "rand_augment",
        "train.epochs": 10,
        "train.checkpoint_every": 3,
    }
    whole, run, rng = tmp_path / "whole", tmp_path / "run", random.Random(0)
    arguments = [*CCL_TRAIN, *flags(scenes, run, settings)]
    for during_a_save in (False, True, False):
        target = step(run) + rng.randint(3, 8)
        with started(arguments, tmp_path / "log") as job:
            job.wait_for(lambda: step(run) >= target, pause=0.002)  # noqa: B023
            if during_a_save:
                # Freeze it while the partial file is there, so that the kill is sure to land in the save.
                while not list(run.glob("checkpoints/.*.partial")):
                    job.process.send_signal(signal.SIGCONT)
                    time.sleep(0.0002)
                    job.process.send_signal(signal.SIGSTOP)
                    assert os.WIFSTOPPED(os.waitpid(job.process.pid, os.WUNTRACED)[1]), job.output
            else:
                time.sleep(rng.uniform(0, 0.05))
        assert job.process.returncode == -signal.SIGKILL and not (run / "results.json").exists()
    assert "Resuming after step" in succeed(arguments, tmp_path / "log")
    succeed([*CCL_TRAIN, *flags(scenes, whole, settings)], tmp_path / "log")
    assert same_weights(whole, run) and losses(whole) == losses(run)
    assert not list(run.glob("checkpoints/.*.partial"))


@pytest.mark.parametrize(
    ("number", "whole_group", "loader"),
    [
        pytest.param(signal.SIGTERM, False, "dali", marks=needs_dali),
        (signal.SIGUSR1, True, "torch"),
        (signal.SIGINT, True, "torch"),
    ],
)
def test_a_signal_to_the_launcher_saves_first(scenes, tmp_path, number, whole_group, loader):
    run = tmp_path / "run"
    settings = ENDLESS | {"loader.backend": loader, "loader.workers": 1, "train.batch_size": 2}
    with started(
        [*launcher("--num_accelerators", 2), "ccl/train.py", *flags(scenes, run, settings)], tmp_path / "log"
    ) as job:
        job.wait_for(lambda: step(run) >= 2)
        job.alive()
        (os.killpg if whole_group else os.kill)(job.process.pid, number)
        job.finish(seconds=30)
    assert f"stopped and saved at step {step(run)}" in job.output and saved_step(run) == step(run)


def test_alone_it_listens_on_loopback_only_and_saves_on_ctrl_c(scenes, tmp_path):
    run = tmp_path / "run"
    with started([*CCL_TRAIN, *flags(scenes, run, ENDLESS)], tmp_path / "log") as job:
        job.wait_for(lambda: step(run) >= 2)
        sockets = [found for process in job.alive() for found in process.net_connections()]
        assert all(ipaddress.ip_address(found.laddr.ip).is_loopback for found in sockets), sockets
        job.process.send_signal(signal.SIGINT)
        assert job.finish(seconds=30) == 75
    assert saved_step(run) == step(run) and "Traceback" not in job.output


def test_a_silent_rank_ends_the_job(scenes, tmp_path):
    run = tmp_path / "run"
    arguments = [
        *launcher("--num_accelerators", 2),
        "ccl/train.py",
        *flags(scenes, run, ENDLESS | {"train.timeout": 5}),
    ]
    with started(arguments, tmp_path / "log") as job:
        job.wait_for(lambda: step(run) >= 2)
        job.ranks()[1].suspend()
        assert job.finish(seconds=5 + 45) != 0  # the launcher waits 30 s before it kills the frozen one
    assert "another rank has died or stopped answering" in job.output


def test_two_nodes_train_one_model_and_one_node_resumes_it(scenes, tmp_path):
    (tmp_path / "hostfile").write_text("node0 slots=1\nnode1 slots=1\n")
    run, port = tmp_path / "run", free_port()
    settings = {"train.batch_norm": "frozen", "train.epochs": 1000, "train.lr": 2e-4}

    def node(rank):
        options = launcher("--hostfile", tmp_path / "hostfile", "--no_ssh", "--node_rank", rank, port=port)
        return started([*options, "ccl/train.py", *flags(scenes, run, settings)], tmp_path / f"log{rank}")

    with node(0) as first, node(1) as second:
        first.wait_for(lambda: step(run) >= 7)
        second.kill()
        assert first.finish(seconds=30) != 0
    assert "2 rank(s)" in first.output and "another rank has died" in first.output
    settings["train.max_steps"] = saved_step(run) + 5
    train(scenes, run, settings)
    train(scenes, tmp_path / "alone", settings)
    assert losses(run) == pytest.approx(losses(tmp_path / "alone"), rel=1e-2)


def test_nodes_without_a_shared_folder_are_refused(scenes, tmp_path):
    port = str(free_port())

    def rank(number):
        place = {
            "RANK": str(number),
            "LOCAL_RANK": "0",
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        return started(
            [*CCL_TRAIN, *flags(scenes, tmp_path / f"disk{number}")], tmp_path / f"log{number}", place
        )

    with rank(0) as first, rank(1) as second:
        assert (first.finish(), second.finish()) == (2, 2)
    assert "rank 1 cannot see" in first.output and "shared file system" in first.output


def test_a_full_disk_leaves_the_last_good_checkpoint(scenes, tmp_path):
    run = tmp_path / "run"
    with started([*CCL_TRAIN, *flags(scenes, run, ENDLESS)], tmp_path / "log") as job:
        job.wait_for(lambda: step(run) >= 6)
        psutil.Process(job.process.pid).rlimit(
            psutil.RLIMIT_FSIZE, (500_000, 500_000)
        )  # a checkpoint has 2 MB
        assert job.finish() == 1
    assert job.output.splitlines()[-1].startswith("ccl: cannot write") and "Traceback" not in job.output
    good = saved_step(run)
    assert not list(run.glob("checkpoints/.*.partial"))
    assert train(scenes, run, ENDLESS | {"train.max_steps": good + 1})["steps"] == good + 1
    assert [row["step"] for row in rows(run / "metrics.jsonl")] == list(range(1, good + 2))
