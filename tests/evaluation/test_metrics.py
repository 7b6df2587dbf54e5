"""The counts against independent answers: OpenCV one threshold at a time, definitions, and real known figures."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import contour_baseline
from ccl.data.geometry import boxes_in_view, centre_window
from ccl.data.samples import Sample
from ccl.evaluation import intervals
from ccl.evaluation.scoring import Rules, score_batch, upsample
from ccl.evaluation.tally import Tally


def tally_of(maps, samples, rules, root=None):
    tally = Tally(rules)
    for start in range(0, len(samples), 4):
        tally.add(score_batch(maps[start : start + 4], samples[start : start + 4], root, rules))
    return tally


def boxed(boxes, frame=(224, 224)):
    return Sample("a", "a", 0, tuple(map(tuple, boxes)), frame)


def block(x0, y0, x1, y1, value=1.0):
    scores = torch.zeros(1, 224, 224)
    scores[0, y0:y1, x0:x1] = value
    return scores


@pytest.mark.parametrize("seed", range(3))
def test_box_metrics_equal_a_loop_over_thresholds(device, seed):
    rng, rules = np.random.default_rng(seed), Rules(0.45, step=0.02)
    maps = upsample(torch.from_numpy(rng.random((7, 4, 4), np.float32)), rules)
    maps = maps * torch.from_numpy(rng.uniform(0.3, 1, (7, 1, 1)))  # a saved map need not reach 1
    truths = [
        np.hstack([rng.integers(0, 70, (k, 2)), rng.integers(130, 224, (k, 2))])
        for k in rng.integers(1, 4, 7)
    ]
    truths[2] = truths[2][:0]  # an image without a box counts for no box metric
    results = tally_of(maps.to(device), list(map(boxed, truths)), rules).results("setting")

    iou = []
    for image, boxes in zip((maps.numpy() * 255).astype(np.uint8), truths, strict=True):
        if len(boxes):
            iou.append(
                contour_baseline.best_iou(
                    image, boxes, contour_baseline.levels_at(image, [*rules.thresholds, 0.45])
                )
            )
    largest, any_contour = np.stack(iou, 1)
    assert results["images_with_boxes"] == 6 and results["images"] == 7
    assert results["gt_known"] == pytest.approx(100 * (largest[:, -1] >= 0.5).mean())
    assert results["max_box_acc"] == pytest.approx(100 * (largest[:, :-1] >= 0.5).mean(0).max())
    best = [(any_contour[:, :-1] >= overlap).mean(0).max() for overlap in (0.3, 0.5, 0.7)]
    assert results["max_box_acc_v2"] == pytest.approx(100 * np.mean(best))


def test_all_counts_of_real_maps_equal_wsolevaluations(real_data, device):
    known = np.load(real_data / "box_scoring.npz")
    maps = torch.from_numpy(np.minimum((known["maps"] + 0.5) / 255, 1)).to(device)
    samples = [boxed(known["boxes"][known["boxes"][:, 0] == i, 1:]) for i in range(len(maps))]
    np.testing.assert_array_equal(
        tally_of(maps, samples, Rules(0.2)).hits, [known["hits_largest"], known["hits_any"]]
    )


def test_top_k_localization_needs_the_class_and_the_box():
    rules, tally = Rules(0.5, step=0.1), Tally(Rules(0.5, step=0.1))
    maps = torch.cat([block(10, 10, 100, 100)] * 3 + [block(150, 150, 200, 200)])
    scores = score_batch(maps, [boxed([(10, 10, 100, 100)])] * 4, None, rules)
    for row, rank in zip(scores.rows, (1, 5, 6, 1), strict=True):
        row["rank"] = rank
    tally.add(scores)
    expected = {
        "top1_cls": 50,
        "top5_cls": 75,
        "top1_loc": 25,
        "top5_loc": 50,
        "gt_known": 75,
        "centre_box": 0,
    }
    assert expected.items() <= tally.results("setting").items()


def test_the_centre_box_takes_its_best_share():
    truths = [(78, 78, 146, 146), (80, 80, 140, 140), (0, 0, 223, 223)]
    results = tally_of(
        torch.zeros(3, 224, 224), [boxed([box]) for box in truths], Rules(0.5, step=0.1)
    ).results("")
    assert results["centre_box"] == pytest.approx(200 / 3) and results["gt_known"] == 0


def test_the_crop_protocol_clips_boxes_and_raises_the_threshold():
    window = centre_window(224, 344)
    assert boxes_in_view(boxed([(0, 200, 400, 688)], (688, 688)), window, 224).tolist() == [[0, 40, 140, 223]]
    maps = torch.maximum(block(0, 0, 224, 224, 0.3), block(50, 50, 150, 150))
    whole, crop = (
        score_batch(maps, [boxed([])], None, Rules(0.2, protocol)).rows[0]["box"]
        for protocol in ("whole", "crop")
    )
    assert whole == [0, 0, 223, 223] and crop == [50, 50, 150, 150]


def test_pxap_is_the_area_under_the_pooled_curve(tmp_path):
    rng = np.random.default_rng(0)
    first, second, ignored = rng.random((3, 224, 224)) < np.array([0.2, 0.1, 0.3])[:, None, None]
    for name, mask in {"first": first, "second": second, "ignored": ignored}.items():
        Image.fromarray(mask).save(tmp_path / f"{name}.png")
    maps = np.minimum(rng.integers(0, 12, (2, 224, 224)) / 16 + first * 0.375, 1)
    samples = [
        Sample("a", "a", 0, masks=("first.png", "second.png"), ignore="ignored.png"),
        Sample("b", "b", 0, masks=("first.png",)),
    ]
    kept = first | second | ~ignored
    scores, truth = np.r_[maps[0][kept], maps[1].ravel()], np.r_[(first | second)[kept], first.ravel()]
    expected = (
        sum(truth[scores >= level].mean() * truth[scores == level].sum() for level in np.unique(scores))
        / truth.sum()
    )
    results = tally_of(torch.from_numpy(maps), samples, Rules(0.2), tmp_path).results("")
    assert results["pxap"] == pytest.approx(100 * expected) and "gt_known" not in results


def test_the_validated_threshold_is_the_middle_of_the_best_range():
    maps = torch.maximum(
        torch.maximum(block(0, 0, 224, 224, 0.3), block(50, 50, 150, 150, 0.7)), block(60, 60, 70, 70)
    )
    assert tally_of(maps, [boxed([(50, 50, 150, 150)])], Rules(0.2)).best_threshold() == pytest.approx(
        0.5, abs=0.01
    )


def test_intervals_by_hand():
    assert intervals.wilson(50, 100) == pytest.approx([40.383, 59.617], abs=1e-3)
    assert intervals.wilson(100, 10) == pytest.approx([72.247, 100], abs=1e-3)
    assert intervals.sign_test(9, 1) == pytest.approx(22 / 1024) and intervals.sign_test(0, 0) == 1
    values = np.array([40.0, 50, 45, 65])  # the jackknife of a mean is its standard error
    spread = 1.959964 * values.std(ddof=1) / math.sqrt(4)
    groups = np.stack([values, np.ones(4)], 1)
    assert intervals.jackknife(lambda sums: sums[0] / sums[1], groups) == pytest.approx(
        [50 - spread, 50 + spread]
    )
