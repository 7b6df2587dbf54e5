"""Recipes, and the model files that later releases must go on opening."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ccl.albums.config import VARIANTS, AlbumConfig
from ccl.recipes import load_recipe, override, recipe_names
from tests.albums.support import write

VERSION_1 = Path(__file__).with_name("model-v1.safetensors")
FEATURES = np.sin(np.arange(20.0)).reshape(5, 4)


def test_a_model_of_format_version_1_gives_what_it_gave(command, tmp_path):
    file = write(tmp_path / "album.npy", FEATURES)
    results = command("albums", "rank", "--model", VERSION_1, "--out", tmp_path / "out", file).results
    assert (results["event"], results["score"]) == ("beach", pytest.approx(0.61073, abs=1e-4))
    assert {row["file"]: row["importance"] for row in results["photos"]} == pytest.approx(
        {"2": 0.29828, "3": 0.24578, "0": 0.19339, "4": 0.15809, "1": 0.10446}, abs=1e-4
    )


def test_using_a_model_needs_no_training_library(tmp_path):
    script = "import sys, ccl.cli, ccl.albums.commands\nassert ccl.cli.main(sys.argv[1:]) == 0\n"
    script += "assert not {'deepspeed', 'ray', 'nvidia.dali'} & set(sys.modules)"
    arguments = ["albums", "rank", "--model", VERSION_1, write(tmp_path / "album.npy", FEATURES)]
    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == 0


def test_an_image_command_sends_an_album_model_to_the_albums(command, tmp_path):
    assert command("export", "--model", VERSION_1, "--out", tmp_path / "a.onnx").refused("`ccl albums`")


def test_a_damaged_model_and_features_of_another_width(command, tmp_path):
    file = write(tmp_path / "album.npy", FEATURES.T)
    assert command("albums", "rank", "--model", VERSION_1, file).refused("has 5 features", "takes 4")
    (tmp_path / "model.safetensors").write_bytes(VERSION_1.read_bytes()[:-4] + b"oops")
    assert command("albums", "rank", "--model", tmp_path, file).refused("damaged")
    assert command("albums", "rank", "--model", tmp_path / "absent", file).refused("no album model")


@pytest.mark.parametrize(
    "name", [name for name in recipe_names(AlbumConfig) if not name.startswith("albums/")]
)
def test_a_recipe_is_a_row_of_the_tables(name):
    folder, model = name.split("/")
    base = load_recipe(f"{folder}/rnn-distas", kind=AlbumConfig)
    assert load_recipe(name, kind=AlbumConfig) == override(base, VARIANTS[model].settings)


def test_the_papers_settings():
    config, scalar = (load_recipe(f"cufed/rnn-{name}", kind=AlbumConfig) for name in ("distas", "scalaras"))
    model, loss, train = config.model, config.loss, config.train
    assert (model.query_size, model.state_size, model.hidden_size, model.dropout) == (128, 512, 300, 0.2)
    assert (loss.sharpness, loss.delta, config.mu_as, scalar.mu_as, config.mu_sim) == (3, 0.8, 0.8, 0.2, 0.01)
    assert (train.subsets, train.subset_size, train.lr, train.batch_size, train.epochs) == (
        20,
        16,
        1e-3,
        64,
        50,
    )


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["albums", "train", "--recipe", "demo"], "demo is for images"),
        (["albums", "train", "--recipe", "pec/cnn-scalaras"], "pec/cnn-att"),
        (
            ["albums", "train", "--loss.mu_sin", "0"],
            "`ccl albums train` does not take --loss.mu_sin; did you mean --loss.mu_sim?",
        ),
        (
            ["train", "--recipe=pec/rnn-distas", "--loss.delta", "2"],
            "--loss.delta should be less than or equal to 1",
        ),
        (["albums", "train", "--recipe", "pec/cnn-att", "--loss.mu_cls", "0"], "nothing would be learnt"),
        (["albums", "tables", "--models", "lstm"], "rnn-distas"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(command, tmp_path, arguments, phrase):
    outcome = command(*arguments, "--data", tmp_path, "--out", tmp_path / "run")
    assert outcome.refused(phrase) and outcome.stderr.count("\n") == 1 and not (tmp_path / "run").exists()
