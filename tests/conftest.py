import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("cpu") and torch.cuda.is_available():
        pytest.skip("compares processes on the CPU: run it with CUDA_VISIBLE_DEVICES=''")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real photos with known answers, which is not part of the project."""
    folder = Path(os.environ.get("CCL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set CCL_TEST_DATA to the folder of real test data")
    return folder.resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CCL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Generated class folders with boxes and masks: 60 training, 10 validation and 20 test images. Read only."""
    from ccl.data.scenes import write_scenes

    folder = tmp_path_factory.mktemp("data") / "scenes"
    write_scenes(folder, scale=0.06)
    return folder


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """A finished run on the scenes. Read only."""
    from tests.support import train

    out = tmp_path_factory.mktemp("trained") / "run"
    train(scenes, out, {"train.epochs": 6, "model.image_size": 48})
    return out


@pytest.fixture
def command(capsys):
    """Runs `ccl` in this process. Returns its exit status, what it wrote to stderr, and its results.json."""
    from ccl.cli import main

    def run(*arguments):
        arguments = list(map(str, arguments))
        capsys.readouterr()
        status = main(arguments)
        written = (
            Path(arguments[arguments.index("--out") + 1], "results.json") if "--out" in arguments else None
        )
        results = json.loads(written.read_text()) if written and written.exists() else None
        return Outcome(status, capsys.readouterr().err, results)

    return run


class Outcome(NamedTuple):
    status: int
    stderr: str
    results: dict | None

    def refused(self, *phrases):
        """Whether it ended as a user's mistake should: status 2, and a last line that holds the phrases."""
        assert self.status == 2 and "Traceback" not in self.stderr, self.stderr
        assert all(str(phrase) in self.stderr.splitlines()[-1] for phrase in phrases), self.stderr
        return True
