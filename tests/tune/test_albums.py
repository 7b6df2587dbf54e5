"""A search on albums."""

import sys

import pytest

from ccl.albums.config import AlbumConfig
from ccl.albums.generated import write_albums
from ccl.recipes import load_recipe
from ccl_tune.space import read_space
from tests.albums.support import flags, settings
from tests.support import same_weights, succeed


@pytest.fixture
def albums(tmp_path):
    write_albums(tmp_path / "albums", per_event=10)
    return tmp_path / "albums"


@pytest.mark.cpu
def test_the_winner_is_chosen_on_validation_and_its_recipe_gives_it_again(albums, search, command, tmp_path):
    grid = {
        "lambda": "[0.1, 3]",
        "delta": "[0.7]",
        "mu_as": "[0.5]",
        "mu_sim": "[0, 0.01]",
        "early_stop": "false",
    }
    arguments = flags(albums, search.out, grid | {"cpus": 1, "train.subsets": 2}, "albums/default")
    output = succeed([sys.executable, "-m", "ccl", "tune", *arguments], tmp_path / "log")
    assert "loss.delta_quantile 0.9995 is set aside" in output
    results, table = search.read("results.json"), search.table()
    assert (results["objective"], results["trials"], results["trainings"]) == ("mean_precision", 4, 4)
    assert results["score"] == max(float(row["mean_precision"]) for row in table)
    assert all(
        search.read(run / "results.json")["split"] == "val" for run in (search.out / "trainings").iterdir()
    )

    best = load_recipe(search.out / "best.yaml", kind=AlbumConfig).loss
    assert results["best"] == {"lambda": best.sharpness, "delta": 0.7, "mu_as": 0.5, "mu_sim": best.mu_sim}
    by_hand = command(
        "albums", "train", "--recipe", search.out / "best.yaml", "--data", albums, "--out", tmp_path / "run"
    )
    assert same_weights(tmp_path / "run", search.out)
    assert by_hand.results["precision_at"] == results["test"]["precision_at"]


def test_the_default_space_has_the_settings_that_the_model_uses():
    assert list(read_space(settings(), None, {}, None)) == [
        "loss.delta",
        "loss.mu_as",
        "loss.mu_sim",
        "loss.sharpness",
    ]
    assert list(read_space(settings(recipe="cufed/cnn-scalaras"), None, {}, None)) == [
        "loss.mu_as",
        "loss.sharpness",
    ]


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"alpha": "[0.1]"}, "does not take --alpha"),
        ({"lambda": "[0]"}, "--lambda should be greater than 0"),
        ({"mu_sim": "[0]", "model.attention": "att"}, "--mu_sim has no effect with --model.attention att"),
        ({"model.attention": "att"}, "name others in --space"),
        ({"eval.holdout": 0}, "no validation albums"),
        ({"objective": "mean_precision"}, "no scores to validate on"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(albums, command, tmp_path, changes, phrase):
    (albums / "scores.csv").unlink()
    assert command("tune", *flags(albums, tmp_path / "out", changes)).refused(phrase)
    assert not (tmp_path / "out").exists()
