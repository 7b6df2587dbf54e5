import subprocess
import sys

import pytest

from ccl.errors import UserError
from ccl.recipes import load_recipe, recipe_names


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        (["--data", "nowhere"], ["--data", "nowhere is not a folder"]),
        (["--recipe", "cub/vgg"], ["unknown recipe", "cub/vgg16"]),
        (["--train.epoch", "3"], ["--train.epoch", "did you mean --train.epochs?"]),
        (["--train.epochs", "0"], ["--train.epochs", "greater than 0"]),
        (["--train.lr", "nan"], ["--train.lr", "finite"]),
        (["--loader.augment", "lots"], ["--loader.augment", "rand_augment"]),
        (["--train.batch_size", "61"], ["60 training images", "batch of 61"]),
        (["--train.accumulation", "5"], ["cannot share a batch of 32"]),
        (["--model.weights", "absent.pth"], ["absent.pth does not exist"]),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(command, scenes, tmp_path, flags, phrases):
    outcome = command("train", "--recipe", "demo", "--data", scenes, "--out", tmp_path / "run", *flags)
    assert (
        outcome.refused(*phrases)
        and len(outcome.stderr.splitlines()) == 1
        and not (tmp_path / "run").exists()
    )


def test_results_are_not_written_among_the_data(command, scenes):
    assert command("train", "--recipe", "demo", "--data", scenes, "--out", scenes / "run").refused(
        "inside the data"
    )


@pytest.mark.parametrize("name", ["runs/absent", "resnet50.nonesuch", "resnet"])
def test_an_unknown_model(command, scenes, tmp_path, name):
    assert command("locate", "--model", name, "--out", tmp_path, scenes / "val").refused(name, "timm name")


def test_help_loads_no_heavy_library():
    script = (
        "import sys, ccl.cli\ntry: ccl.cli.main(['train', '--help'])\nfinally: print(sorted(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--train.batch_per_rank" in output and "'torch'" not in output and "'numpy'" not in output


def test_using_a_model_needs_no_training_library(trained, scenes, tmp_path):
    script = "import sys, ccl.cli, ccl.commands.score, ccl.commands.evaluate\n"
    script += "assert ccl.cli.main(sys.argv[1:]) == 0\n"
    script += "assert not {'deepspeed', 'ray', 'nvidia.dali'} & set(sys.modules)"
    arguments = ["locate", "--model", trained, "--out", tmp_path, scenes / "val"]
    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == 0


def test_doctor_checks_the_fast_paths(command, tmp_path):
    outcome = command("doctor", "--out", tmp_path)
    status = {row["check"]: row["status"] for row in outcome.results["checks"]}
    assert outcome.status == 0, outcome.results
    assert [status[name] for name in ("pair_cross_entropy", "pair_entropy", "decouple_loss", "boxes")] == [
        "ok"
    ] * 4


@pytest.mark.parametrize(
    ("name", "size", "lr", "batch", "epochs", "alpha", "resize", "threshold"),
    [
        ("cub/vgg16", 224, 5e-4, 12, 100, 1e-3, 344, 0.14),
        ("cub/inception_v3", 299, 1e-4, 12, 100, 1e-4, 500, 0.21),
        ("cub/resnet50", 224, 5e-5, 12, 100, 0.012, 344, 0.16),
        ("ilsvrc/vgg16", 224, 5.85e-5, 72, 20, 0.12, 306, 0.16),
        ("ilsvrc/inception_v3", 299, 2e-4, 126, 20, 1e-5, 424, 0.18),
        ("ilsvrc/resnet50", 224, 1e-5, 72, 20, 1e-4, 280, 0.22),
    ],
)
def test_the_papers_recipes(name, size, lr, batch, epochs, alpha, resize, threshold):
    config = load_recipe(name)
    assert (config.model.backbone, config.model.image_size, config.loss.alpha) == (
        name.split("/")[1],
        size,
        alpha,
    )
    assert (config.train.lr, config.train.batch_size, config.train.epochs) == (lr, batch, epochs)
    assert (config.eval.resize, config.eval.threshold, config.eval.holdout) == (resize, threshold, 0)


def test_every_recipe_loads_and_a_users_can_extend_one(tmp_path):
    assert len({load_recipe(name) for name in recipe_names()}) >= 9
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfextends: cub/vgg16\r\n\r\ntrain:\r\n  lr: 1e-3\r\n")
    config = load_recipe(tmp_path / "mine.yaml", {"train.epochs": "3"})
    assert (config.model.backbone, config.train.lr, config.train.epochs) == ("vgg16", 1e-3, 3)
    (tmp_path / "typo.yaml").write_text("train: {epoch: 3}")
    with pytest.raises(
        UserError, match=r"typo\.yaml: train\.epoch is not a setting; did you mean train\.epochs"
    ):
        load_recipe(tmp_path / "typo.yaml")
