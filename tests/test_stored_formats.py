"""What users stored with format version 1 must open in every later release. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import pytest

from ccl.recipes import load_recipe
from ccl.training.job import train
from tests.support import losses, rows

STORED = Path(__file__).parent / "format-1"  # five of ten steps of a run on the `scenes` fixture


def test_the_model_gives_its_stored_results(command, scenes, tmp_path):
    flags = "--model", STORED / "model.safetensors", "--data", scenes, "--out", tmp_path
    results = command("evaluate", *flags, "--train.precision", "fp32").results
    stored = json.loads((STORED / "results.json").read_text())
    assert (results["threshold"], results["top1_cls"]) == (stored["threshold"], stored["top1_cls"])
    assert results["pxap"] == pytest.approx(stored["pxap"], abs=0.5)
    now, then = ([row["score"] for row in rows(run / "per_image.jsonl")] for run in (tmp_path, STORED))
    assert now == pytest.approx(then, abs=0.01)
    assert command("compare", STORED, tmp_path).status == 0


def test_the_checkpoint_resumes_as_it_would_have(scenes, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    train(load_recipe(run / "config.yaml", {"train.max_steps": None}), scenes, run)
    assert losses(run)[5:] == pytest.approx([4.563, 4.884, 4.467, 4.789, 4.335], rel=0.02)
