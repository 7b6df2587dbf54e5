import json
import shutil

import pytest

from tests.support import rows, train


@pytest.fixture
def evaluate(command, trained, scenes, tmp_path):
    def run(out, *flags, model=trained, data=scenes):
        return command("evaluate", "--model", model, "--data", data, "--out", tmp_path / out, *flags)

    return run


def test_it_repeats_the_results_of_training(evaluate, trained, tmp_path):
    results, of_training = evaluate("out").results, json.loads((trained / "results.json").read_text())
    metrics = ["top1_cls", "top5_cls", "top1_loc", "top5_loc", "gt_known", "max_box_acc", "max_box_acc_v2"]
    metrics += ["pxap", "centre_box"]
    assert all(
        results[key] == pytest.approx(of_training[key], abs=0.1) for key in (*metrics, "images", "threshold")
    )
    assert all(low <= results[key] <= high for key in metrics for low, high in [results["intervals"][key]])
    per_image = rows(tmp_path / "out/per_image.jsonl")
    assert 5 * sum(row["predicted"] == row["label"] for row in per_image) == results["top1_cls"]


def test_test_images_never_choose_the_threshold(evaluate, scenes, tmp_path):
    moved = shutil.copytree(scenes, tmp_path / "moved")
    lines = (moved / "boxes.csv").read_text().splitlines()
    (moved / "boxes.csv").write_text(
        "\n".join(f"{row.split(',')[0]},0,0,110,110" if row.startswith("test") else row for row in lines)
    )
    flags = "--eval.combination", "linear"  # other heatmaps, so the threshold is chosen anew
    honest, other = evaluate("a", *flags).results, evaluate("b", *flags, data=moved).results
    assert honest["threshold_source"] == "validation" and honest["threshold"] == other["threshold"]
    assert honest["gt_known"] != other["gt_known"]


def test_split_protocol_and_threshold(evaluate):
    results = evaluate("out", "--split", "val", "--protocol", "crop", "--eval.threshold", 0.4).results
    assert {
        "images": 10,
        "protocol": "crop",
        "threshold": 0.4,
        "threshold_source": "setting",
    }.items() <= results.items()


def test_classes_match_by_name(evaluate, scenes, tmp_path):
    for name in ("hexagon", "star"):
        shutil.copytree(scenes / "test" / name, tmp_path / "few/test" / name)
    evaluate("all"), evaluate("some", data=tmp_path / "few")
    ranks = [
        {row["image"]: row["rank"] for row in rows(tmp_path / out / "per_image.jsonl")}
        for out in ("some", "all")
    ]
    assert len(ranks[0]) == 8 and ranks[0].items() <= ranks[1].items()
    (tmp_path / "few/test/star").rename(tmp_path / "few/test/moon")
    assert evaluate("none", data=tmp_path / "few").refused("no class 'moon'")


@pytest.mark.parametrize("method", ["ccl", "tent"])
def test_adaptation_is_seeded_learns_and_leaves_the_model_alone(evaluate, trained, tmp_path, device, method):
    before = (trained / "model.safetensors").read_bytes()

    def scores(out, *flags):  # 20 images in batches of 19 end with a batch of one
        assert evaluate(out, "--adapt", method, "--adapt.batch_size", 19, *flags).results["images"] == 20
        return [(row["image"], row["score"]) for row in rows(tmp_path / out / "per_image.jsonl")]

    slow, fast = scores("slow", "--adapt.lr", 1e-9), scores("fast", "--adapt.lr", 1e-2)
    assert slow[:19] == fast[:19] and slow[19] != fast[19]  # each batch is predicted before it is learnt from
    if device.type == "cpu":
        assert scores("again", "--adapt.lr", 1e-2) == fast
    order = [name for name, _ in fast]
    assert order != sorted(order) and order != [name for name, _ in scores("seed", "--seed", 1)]
    assert (trained / "model.safetensors").read_bytes() == before


def test_ccl_adaptation_needs_an_extractor(evaluate, scenes, tmp_path):
    train(scenes, tmp_path / "baseline", {"model.counterfactual": False, "train.max_steps": 1})
    assert evaluate("out", "--adapt", "ccl", model=tmp_path / "baseline").refused("--adapt tent")


def test_compare_counts_the_images_that_flipped(evaluate, command, tmp_path):
    good, bad = evaluate("good").results, evaluate("bad", "--eval.threshold", 0.9).results
    compared = command("compare", tmp_path / "good", tmp_path / "bad", "--out", tmp_path / "diff").results
    row = next(row for row in compared["differences"] if row["metric"] == "gt_known")
    assert row["change"] == pytest.approx(bad["gt_known"] - good["gt_known"]) and row["p"] < 0.01
    assert row["worse"] == sum(
        "gt_known" in change["lost"] for change in rows(tmp_path / "diff/changes.jsonl")
    )
    evaluate("val", "--split", "val")
    assert command("compare", tmp_path / "good", tmp_path / "val").refused("different images")


def test_the_report_is_one_offline_file_and_escapes_names(scenes, tmp_path):
    name = '<img src=x onerror=alert(1)> & "é"'
    for source, target in ("disc", name), ("star", "star"):
        shutil.copytree(scenes / "train" / source, tmp_path / "data" / target)
    train(tmp_path / "data", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x onerror=alert(1)&gt; &amp; &#34;é&#34;" in page
    assert page.count(' src="') == page.count(' src="data:image/') >= 4 and "://" not in page


@pytest.mark.download
def test_known_answer_of_a_pretrained_resnet50(evaluate, real_data):
    results = evaluate("out", model="resnet50.tv_in1k", data=real_data / "imagenet").results
    found = [results[key] for key in ("top1_cls", "max_box_acc", "max_box_acc_v2")]
    assert results["images"] == 200 and found == pytest.approx([73.5, 61.0, 62.17], abs=1)
