import json
import statistics

import pytest

from ccl.flags import TABLES as CHOICES
from ccl.paper_tables import TABLES
from ccl.recipes import load_recipe
from tests.support import flags, train

SHORT = {"train.max_steps": 2}


@pytest.mark.parametrize("name", CHOICES)
def test_every_row_has_settings_and_figures(name):
    metrics, variants, figures = TABLES[name]
    for recipe, rows in figures.items():
        assert [len(row) for row in rows] == [len(metrics)] * len(variants)
        configs = {(load_recipe(recipe, {**v.training, **v.heatmap}), v.adapt) for v in variants}
        assert len(configs) == len(variants)


def test_a_table_is_its_runs_and_another_table_reuses_them(command, scenes, tmp_path):
    arguments = flags(scenes, tmp_path / "tables", SHORT | {"eval.combination": "linear"})
    assert command("reproduce", "--table", "vii", "--seeds", 1, *arguments).status == 0
    first = {path: path.stat().st_mtime_ns for path in tmp_path.glob("tables/*/**/results.json")}
    cam, with_ccl = command(
        "reproduce", "--table", "VII", "--seeds", 2, *arguments, "--train.log_every", 2
    ).results["rows"]
    assert len(first) == 6 and all(path.stat().st_mtime_ns == time for path, time in first.items())

    by_hand = train(scenes, tmp_path / "by hand", SHORT | {"seed": 1, "model.counterfactual": False})
    found = cam["whole"]["outside_share"]
    assert found["values"][1] == pytest.approx(by_hand["outside_share"], abs=1e-3)
    assert (found["mean"], found["sd"]) == (
        statistics.mean(found["values"]),
        statistics.stdev(found["values"]),
    )
    assert cam["crop"]["outside_share"] != found and "swapped_cls" in cam["whole"]
    assert (cam["paper"]["gt_known"], with_ccl["paper"]["gt_known"]) == (75.6, 82.2)

    rows = command("reproduce", "--table", "VI", "--seeds", 1, *arguments).results["rows"]
    assert [row["runs"] for row in rows] == [with_ccl["runs"][:1]] * 3
    methods = (tmp_path / "tables" / with_ccl["runs"][0]).glob("crop-*/results.json")
    assert {json.loads(path.read_text())["adapt"] for path in methods} == {"none", "tent", "ccl"}
