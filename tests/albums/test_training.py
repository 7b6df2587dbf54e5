"""Runs on the real engine: what they learn, what they keep, and how they resume."""

import json
import shutil
import statistics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ccl.albums.config import AlbumConfig
from ccl.albums.data import assign_roles
from ccl.albums.job import train
from ccl.albums.layouts import read_albums
from ccl.albums.saved import load_album_model
from ccl.recipes import load_recipe
from tests.albums.support import flags, settings, write
from tests.support import launcher, losses, rows, same_weights, succeed

pytest.importorskip("deepspeed")


def test_supervision_ranks_far_above_chance_and_plain_attention_in_short_and_long_runs(generated, tmp_path):
    """The paper's recipes as they are. Their rate is constant, so a run of 5 epochs is the start of one of 50."""
    found = {}
    for name in ("att", "scalaras", "distas"):
        for epochs in (5,) if name == "att" else (5, 50):  # plain attention ranks best at its start
            changes = {"train.max_steps": epochs * (132 * 20 // 64)}
            config = load_recipe(f"cufed/cnn-{name}", changes, kind=AlbumConfig)
            found[name, epochs] = train(config, generated, tmp_path / name)
    for (name, _), results in found.items():
        if name != "att":
            assert results["precision_at"]["20"] > 50 and results["accuracy"] > 90
            assert results["mean_precision"] > found["att", 5]["mean_precision"] + 5
    last = rows(tmp_path / "distas/validation.jsonl")[-1]
    assert last["epoch"] == 50 and last["mean_precision_max"] < 40  # what the defaults guard against
    sharing = [["beach", "cruise"], ["birthday", "wedding"], ["hiking", "skiing"]]
    assert sorted(row["events"] for row in found["distas", 50]["event_pairs"][:3]) == sharing


@pytest.mark.parametrize(
    "changes", [{}, {"loss.joint": True, "train.zero_stage": 2}], ids=["default", "joint"]
)
def test_observed_scores_never_move_and_the_rest_of_the_table_does(generated, tmp_path, changes):
    train(settings(changes | {"eval.select": "last"}), generated, tmp_path)
    albums, events = assign_roles(read_albums(generated).albums, 0.1).train, load_album_model(tmp_path).events
    table = load_file(tmp_path / "table.safetensors")["table"]
    own = np.concatenate([[events.index(album.events[0])] * len(album.photos) for album in albums])
    scores = torch.from_numpy(np.concatenate([album.score_array() for album in albums])).float()
    assert torch.equal(table[range(len(own)), own], scores) and (table != 0).float().mean() > 0.7
    parameter = load_file(max((tmp_path / "checkpoints").glob("step-*")))["model/table"]
    assert not parameter[range(len(own)), own].any()


def test_the_best_epoch_and_head_on_validation_are_kept_across_resumes(generated, command, tmp_path):
    changes = {"train.epochs": 8, "train.lr": 0.4}  # so high that some later epochs are worse
    results = train(settings(changes), generated, tmp_path / "whole")
    epochs = rows(tmp_path / "whole/validation.jsonl")
    best = max(epochs, key=lambda row: row["mean_precision"])
    assert results["best_epoch"] == best["epoch"] < 8
    assert best["mean_precision"] == best[f"mean_precision_{results['head']}"]
    evaluate = (
        "albums",
        "evaluate",
        "--model",
        tmp_path / "whole",
        "--data",
        generated,
        "--out",
        tmp_path / "scores",
    )
    for head in ("max", "predicted"):
        scored = command(*evaluate, "--split", "val", "--eval.head", head).results
        assert scored["mean_precision"] == pytest.approx(best[f"mean_precision_{head}"])
        assert scored["mean_precision"] <= best["mean_precision"]
    assert command(*evaluate).results["precision_at"] == results["precision_at"]

    for stop in (6, 29, None):
        resumed = train(settings(changes | {"train.max_steps": stop}), generated, tmp_path / "parts")
    assert resumed == results and same_weights(tmp_path / "whole", tmp_path / "parts")
    assert rows(tmp_path / "parts/validation.jsonl") == epochs


def test_the_papers_rule_is_a_setting(generated, tmp_path):
    results = train(settings({"eval.head": "max"}), generated, tmp_path)
    assert results["head"] == load_album_model(tmp_path).head == "max"
    assert all(
        row["mean_precision"] == row["mean_precision_max"] for row in rows(tmp_path / "validation.jsonl")
    )


@pytest.mark.cpu
def test_two_ranks_under_the_launcher_agree_with_one(generated, album_run, tmp_path):
    """They resume one rank's run, under another ZeRO stage."""
    train(settings({"train.max_steps": 1}), generated, tmp_path / "run")
    arguments = flags(generated, tmp_path / "run", {"train.zero_stage": 2})
    succeed([*launcher("--num_accelerators", 2), "ccl/train.py", *arguments], tmp_path / "log")
    assert "ranks: 2" in (tmp_path / "run/config.yaml").read_text()
    assert len(losses(album_run)) == 8 and losses(tmp_path / "run") == pytest.approx(
        losses(album_run), rel=1e-5
    )
    for name in ("model", "table"):
        two, one = (load_file(run / f"{name}.safetensors") for run in (tmp_path / "run", album_run))
        torch.testing.assert_close(two, one, rtol=0, atol=1e-4)


def test_accumulation_changes_nothing(generated, album_run, tmp_path):
    train(settings({"train.accumulation": 2}), generated, tmp_path)
    assert losses(tmp_path) == pytest.approx(losses(album_run), rel=1e-4)


@pytest.fixture
def unscored(generated, tmp_path):
    return shutil.copytree(generated, tmp_path / "data", ignore=shutil.ignore_patterns("scores.csv"))


def test_without_scores_the_table_starts_as_noise_and_no_ranking_is_scored(unscored, command, tmp_path):
    outcome = command("albums", "train", *flags(unscored, tmp_path / "run", {"loss.delta": 1}))
    assert (
        not {"precision_at", "event_pairs"} & outcome.results.keys()
        and outcome.results["head"] == "predicted"
    )
    assert "L_sim only repels" in outcome.stderr
    ranked = command("albums", "rank", "--model", tmp_path / "run", unscored / "features/beach/0.npy")
    assert ranked.status == 0 and "learnt from no importance scores" in ranked.stderr
    similarity = [row["similarity"] for row in rows(tmp_path / "run/metrics.jsonl")]
    assert similarity[-1] < similarity[0]
    quantile = command("albums", "train", *flags(unscored, tmp_path / "other", {"loss.delta_quantile": 0.99}))
    assert quantile.results["above_delta"] == pytest.approx(1, abs=0.01)
    refused = command("albums", "train", *flags(unscored, tmp_path / "scalar", recipe="cufed/cnn-scalaras"))
    assert refused.refused("ScalarAS", "scores.csv") and not (tmp_path / "scalar").exists()


def test_a_run_is_continued_only_as_it_began(generated, unscored, album_run, scenes, command, tmp_path):
    run = shutil.copytree(album_run, tmp_path / "run")
    assert command("albums", "train", *flags(generated, run, {"loss.mu_sim": 0})).refused(
        "loss.mu_sim was 0.01, now 0"
    )
    assert command("albums", "train", *flags(unscored, run)).refused("other albums, scores or features")
    assert command("train", "--recipe", "demo", "--data", scenes, "--out", run).refused(
        "holds a run on albums"
    )
    assert command("train", "--recipe", run / "config.yaml", "--data", generated, "--out", run).status == 0
    assert same_weights(run, album_run)


@pytest.mark.parametrize(
    ("albums", "phrase"), [(["a/1", "a/2"], "of 1 event(s)"), (["a/1", "b/1"], "no album to test on")]
)
def test_too_few_albums(command, tmp_path, albums, phrase):
    for name in albums:
        write(tmp_path / f"data/{name}.npy", np.ones((2, 3)))
    assert command("albums", "train", "--data", tmp_path / "data", "--out", tmp_path / "run").refused(phrase)


def test_the_tables_are_the_mean_and_spread_of_their_runs(generated, command, tmp_path):
    out, models = tmp_path / "tables", ["mean-pool", "cnn-scalaras", "rnn-distas", "max-relevance"]
    results = command("albums", "tables", *flags(generated, out), "--seeds", 2, "--models", *models).results
    assert (
        list(results["models"]) == ["random", *models]
        and "precision_at" not in results["models"]["mean-pool"]
    )
    runs = sorted((out / "rnn-distas").iterdir())
    values = [json.loads((run / "results.json").read_text())["precision_at"]["20"] for run in runs]
    row, mean, sd = results["models"]["rnn-distas"], statistics.mean(values), statistics.stdev(values)
    assert sd > 0 and row["spread"]["precision_at"]["20"] == {"mean": mean, "sd": sd, "values": values}
    page = (out / "report.html").read_text()
    assert page.count("<table>") == 4 and f"{mean:.1f} ± {sd:.1f}" in page and results["event_pairs"]
    assert load_album_model(out / "max-relevance/seed-1").config.model.relevance == "max"

    together = command(
        "albums", "evaluate", "--model", *runs, "--data", generated, "--out", tmp_path / "both"
    ).results
    assert together["spread"] == row["spread"] and together["precision_at"]["20"] == mean
    album = generated / "features/beach/0.npy"
    assert command("albums", "rank", "--model", out / "mean-pool/seed-0", album).refused("cannot rank")
