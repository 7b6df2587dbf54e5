"""Whole searches on the Ray that the command starts for itself."""

import shutil

import pytest
from PIL import Image

from ccl.flags import OBJECTIVES
from ccl.recipes import load_recipe
from tests.support import flags, same_weights
from tests.tune.sockets import addresses_of

GRID = {"alpha": "[0.001, 0.1]", "beta": "[0.1, 0.2]", "delta": "[0.012, 0.1]", "temperature": "[15, 30]"}
# Several large steps, or the ten validation images would score the same under any adaptation.
ADAPTATION = {"adapt.batch_size": 4, "adapt.lr": 0.003}


@pytest.mark.cpu
def test_the_grid_of_16_takes_two_trainings_and_scores_as_by_hand(search, scenes, tmp_path, command):
    addresses = set()
    with search.start(cpus=1, **GRID, **ADAPTATION) as job:
        job.wait_for(
            lambda: addresses.update(addresses_of(job.alive())) or job.process.poll() is not None, pause=1
        )
        assert job.finish(seconds=3) == 0, job.output
    assert addresses and all(address.is_loopback for address in addresses)
    assert (
        job.output.startswith("2 training(s) with 8 trial(s) each")
        and "ray" not in job.output.lower().split()
    )

    results, table = search.read("results.json"), search.table()
    assert (results["trials"], results["trainings"]) == (16, 2)
    assert len({tuple(row[key] for key in row if "." in key) for row in table}) == 16
    assert len({row["pxap"] for row in table}) == 16
    assert results["score"] == max(float(row["max_box_acc_v2"]) for row in table)
    for run in (search.out / "trainings").iterdir():
        assert search.read(run / "results.json")["split"] == "val"
    assert min(Image.open(search.out / "objective.png").size) > 300

    # The winner's recipe gives the same model, on which the last trial follows seven that must leave no trace.
    run, best = tmp_path / "by hand", search.out / "best.yaml"
    assert command("train", "--recipe", best, "--data", scenes, "--out", run).status == 0
    assert same_weights(run, search.out)
    config = load_recipe(best)
    assert results["best"] == {
        "alpha": config.loss.alpha,
        "threshold": config.eval.threshold,
    } | config.adapt.model_dump(include={"beta", "delta", "temperature"})
    last = [row for row in table if float(row["loss.alpha"]) == config.loss.alpha][-1]
    settings = [text for key in last if key.startswith("adapt.") for text in (f"--{key}", last[key])]
    evaluate = ("evaluate", "--data", scenes, "--out", tmp_path / "scores", "--adapt", "ccl", "--model")
    by_hand = command(*evaluate, run, "--split", "val", *settings).results
    assert {key: float(last[key]) for key in OBJECTIVES} == {key: by_hand[key] for key in OBJECTIVES}
    for model in (run, search.out):
        tested = command(*evaluate, model).results
        assert all(tested[key] == results["test"][key] for key in (*OBJECTIVES, "threshold", "gt_known"))
    assert results["test"]["threshold_source"] == "validation"
    photo = next((scenes / "test").rglob("*.jpg"))
    assert command("locate", "--model", search.out, "--out", tmp_path / "boxes", photo).results["predictions"]

    shutil.rmtree(search.out / "test")
    again = command("tune", *flags(scenes, search.out, GRID | ADAPTATION))
    assert again.results == results and not (search.out / "test").exists()
    changed = command("tune", *flags(scenes, search.out, GRID | ADAPTATION | {"seed": 1}))
    assert changed.refused("other settings", "seed was 0, now 1")


def test_a_killed_optuna_search_resumes_and_outlasts_failures(search, scenes, command):
    space = """
        model.weights: [null, "=1+1"]
        adapt.lr: {low: 1e-5, high: 1e-2, log: true}
        eval: {combination: [plain, linear]}
    """
    settings = {"cpus": 1, "trials_per_training": 20, "train.epochs": 1}
    with search.start(space, **settings) as job:
        job.wait_for(search.trainings)
        assert command("tune", *job.process.args[4:]).refused("in use by another search")
        job.wait_for(lambda: len(search.finished_trials()) >= 2, pause=0.02)
        job.alive()
        job.process.kill()
        job.finish(seconds=30)  # Ray ends with it
    assert "the 10 validation images fit in one adaptation batch" in job.output
    earlier, trained = (
        search.finished_trials(),
        (search.out / "trainings/1/model.safetensors").stat().st_mtime_ns,
    )
    assert len(earlier) < 20

    with search.start(space, **settings) as job:
        assert job.finish() == 0, job.output
    assert all(trial in search.finished_trials() for trial in earlier)
    assert job.output.count("\nTrial ") == 20 - len(earlier)
    assert (search.out / "trainings/1/model.safetensors").stat().st_mtime_ns == trained

    *trials, failed = search.table()
    rates = {float(row["adapt.lr"]) for row in trials}
    assert len(rates) == 20 and min(rates) >= 1e-5 and max(rates) <= 1e-2
    assert (failed["status"], failed["model.weights"]) == ("failed", "'=1+1")
    [failure] = search.read("results.json")["failures"]
    assert "=1+1 does not exist" in failure["cause"] and failure["cause"] in job.output
