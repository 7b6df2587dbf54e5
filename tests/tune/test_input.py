"""What is settled before Ray starts."""

import shutil

import pytest

from ccl.recipes import load_recipe, recipe_names
from ccl_tune.plan import prepare_validation
from ccl_tune.space import Range, needs_training, read_space
from tests.support import GATED, flags, free_port


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"alpha": "[0.1, 0.2"}, "--alpha takes a list"),
        ({"alpha": "[]"}, "--alpha takes a list"),
        ({"alpha": "0.1,0.2"}, "--alpha should be a valid number"),
        ({"alpha": "[0.1, true]"}, "--alpha should be a number"),
        ({"alpha": "[.nan]"}, "--alpha should be a finite number"),
        ({"beta": "[0.1, 2]"}, "--beta should be less than or equal to 1, not 2"),
        ({"beta": "{low: 0.5, high: 0.1}"}, "--beta: low must be less than high"),
        ({"delta": "{low: 0, high: 1, log: true}"}, "must begin above 0"),
        ({"delta": "{min: 0, max: 1}"}, "--delta takes a list"),
        ({"beta": "[0.1]", "adapt": "tent"}, "--beta has no effect with --adapt tent"),
        ({"model.counterfactual": "false"}, "pass --adapt tent or none"),
        (GATED, "pass --objective top1_cls"),
        (GATED | {"adapt": "tent", "alpha": "[0.1]"}, "this model has none"),
        ({"ranks": 5}, "5 rank(s) cannot share a batch of 12"),
        ({"ranks": 0}, "--ranks: expected a whole number"),
        ({"ranks": 2, "gpus_per_rank": 0.5}, "cannot share a GPU"),
        ({"gpus_per_rank": 2}, "raise --ranks"),
        ({"address": "local"}, "HOST:PORT"),
        ({"space": "train.lrr: [1]"}, "train.lrr is not a setting; did you mean train.lr?"),
        ({"space": "train: {lr: [0.1, -1]}"}, "space.yaml: train.lr should be greater than 0"),
        ({"space": "eval.threshold: [0.1]"}, "cannot be searched"),
        ({"space": "eval.combination: {low: linear, high: plain}"}, "between two numbers"),
        ({"space": "{}"}, "names no setting"),
        ({"space": "model.counterfactual: [true, false]"}, "pass --adapt tent or none"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(command, scenes, tmp_path, settings, phrase):
    if "space" in settings:
        (tmp_path / "space.yaml").write_text(settings["space"])
        settings = {"space": tmp_path / "space.yaml"}
    outcome = command("tune", *flags(scenes, tmp_path / "out", settings))
    assert outcome.refused(phrase) and outcome.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_an_address_where_nothing_listens_is_refused(command, scenes, tmp_path):
    assert command("tune", *flags(scenes, tmp_path, {"address": f"127.0.0.1:{free_port()}"})).refused(
        "cannot join"
    )


@pytest.mark.parametrize(("file", "phrase"), [("notes.txt", "other files"), ("search.json", "damaged")])
def test_a_folder_that_holds_something_else_is_left_alone(command, scenes, tmp_path, file, phrase):
    (tmp_path / file).write_text("{")
    assert command("tune", *flags(scenes, tmp_path)).refused(phrase)
    assert (tmp_path / file).read_text() == "{"


def test_data_without_boxes_is_offered_a_classification_objective(command, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("boxes.csv", "masks"))
    assert command("tune", *flags(data, tmp_path / "out")).refused("no boxes", "--objective top1_cls")
    config = load_recipe("demo", {"eval.threshold": 0.3})
    assert prepare_validation(config, data, "top1_cls")[0] == config


def test_a_recipe_of_the_paper_gets_validation_images_and_is_told_so(scenes, tmp_path, capsys):
    data = shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("val", "boxes.csv"))
    config, _ = prepare_validation(load_recipe("cub/vgg16"), data, "pxap")
    assert (config.eval.holdout, config.eval.threshold) == (0.1, None)
    said = capsys.readouterr().err
    assert "eval.holdout is 0.1" in said and "eval.threshold 0.14 is set aside" in said


def test_a_space_is_typed_and_sorted_into_stages(tmp_path):
    (tmp_path / "space.yaml").write_text(
        "alpha: [1]\ntrain: {epochs: {low: 2, high: 9}, lr: [1e-3, 0.001, 1]}\neval.map_source: extractor"
    )
    flagged = {"alpha": "[1e-3, 0]", "temperature": "{low: 1, high: 30, log: true}"}
    space = read_space(load_recipe("demo"), tmp_path / "space.yaml", flagged, "ccl")
    assert space == {
        "loss.alpha": [0.001, 0],
        "train.epochs": Range(2, 9),
        "train.lr": [0.001, 1],
        "adapt.temperature": Range(1, 30, log=True),
        "eval.map_source": ["extractor"],
    }
    assert (type(space["train.epochs"].low), type(space["adapt.temperature"].low)) == (int, float)
    assert {key for key in space if not needs_training(key)} == {"adapt.temperature", "eval.map_source"}


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if name.startswith(("cub/", "ilsvrc/"))])
def test_the_default_space_covers_the_recipe(recipe):
    config = load_recipe(recipe)
    space = read_space(config, None, {}, "ccl")
    assert config.loss.alpha in space["loss.alpha"]
    assert all(
        getattr(config.adapt, name) in space[f"adapt.{name}"] for name in ("beta", "delta", "temperature")
    )
