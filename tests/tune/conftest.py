import csv
import json
import sys
from itertools import count

import pytest
import torch

from tests.support import flags, started


@pytest.fixture(autouse=True)
def needs_ray():
    pytest.importorskip("ray", reason="Ray is not installed")
    pytest.importorskip("optuna", reason="Optuna is not installed")


class Search:
    """`ccl tune` in a process of its own, on the tiny scenes."""

    def __init__(self, data, folder):
        self.data, self.folder, self.out, self.runs = data, folder, folder / "search", count()

    def start(self, space=None, environment=None, **settings):
        if space:
            (self.folder / "space.yaml").write_text(space)
            settings["space"] = self.folder / "space.yaml"
        arguments = [sys.executable, "-m", "ccl", "tune", *flags(self.data, self.out, settings)]
        return started(arguments, self.folder / f"{next(self.runs)}.log", environment)

    def read(self, name):
        return json.loads((self.out / name).read_text())

    def trainings(self):
        return self.read("search.json")["trainings"] if (self.out / "search.json").exists() else []

    def finished_trials(self):
        trials = (trial for training in self.trainings() for trial in training["trials"])
        return [trial for trial in trials if trial["status"] == "done"]

    def table(self):
        with (self.out / "trials.csv").open(newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def search(scenes, tmp_path):
    return Search(scenes, tmp_path)


@pytest.fixture(autouse=True)
def one_thread():
    """As a trial has, so that a run by hand adds in the same order and gives the same bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
