import shutil

import numpy as np
import pytest

from benchmarks.score import write_maps
from tests.data.builders import write_layout


@pytest.fixture
def maps(tmp_path):
    """Two 448 x 224 images. In the second, only the smaller of two blobs is the object, with an IoU of 0.4."""
    folder = tmp_path / "metadata/CUB/test"
    folder.mkdir(parents=True)
    (folder / "image_ids.txt").write_text("x/a.jpg\nx/b.jpg")
    (folder / "image_sizes.txt").write_text("x/a.jpg,448,224\nx/b.jpg,448,224")
    (folder / "localization.txt").write_text("x/a.jpg,20,10,200,100\nx/b.jpg,300,150,398,199")
    a, b = np.zeros((2, 224, 224))
    a[10:100, 10:100] = b[10:100, 10:100] = b[150:199, 150:169] = 1
    (tmp_path / "maps/x").mkdir(parents=True)
    np.save(tmp_path / "maps/x/a.jpg.npy", a)
    np.save(tmp_path / "maps/x/b.jpg.npy", b.astype(np.float32))
    return tmp_path / "maps"


@pytest.fixture
def score(command, maps, tmp_path):
    flags = (
        "--scoremap_root",
        maps,
        "--metadata_root",
        tmp_path / "metadata",
        "--dataset_name",
        "CUB",
        "--split",
        "test",
    )
    return lambda *more: command("score", *flags, "--out", tmp_path / "out", *more)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], 50),
        (["--multi_iou_eval", "True", "--multi_contour_eval", "False"], 50),
        (["--multi_iou_eval", "--multi_contour_eval"], 200 / 3),
        (["--multi_iou_eval", "--multi_contour_eval", "--iou_threshold_list", 10, 40], 100),
    ],
)
def test_wsolevaluations_flags(score, flags, expected):
    results = score(*flags).results
    assert (results["localization"], results["max_box_acc"], results["max_box_acc_v2"]) == pytest.approx(
        (expected, 50, 200 / 3)
    )


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "is missing"),
        (np.full((224, 224), np.nan), "NaN"),
        (np.full((224, 224), 1.5), "[0, 1]"),
        (np.full((224, 224), -0.1), "[0, 1]"),
        (np.zeros((3, 224, 224)), "2-D"),
        (np.array([{}]), "file of numbers"),
    ],
)
def test_a_bad_map_is_named(score, maps, content, reason):
    path = maps / "x/b.jpg.npy"
    path.unlink() if content is None else np.save(path, content)
    assert score().refused(path, reason)


def test_other_sizes_are_resized_and_said_so(score, maps):
    np.save(maps / "x/a.jpg.npy", np.kron(np.load(maps / "x/a.jpg.npy"), np.ones((2, 3))))
    outcome = score()
    assert outcome.results["max_box_acc"] == 50 and "1 map(s) were not 224 x 224" in outcome.stderr


def test_saved_maps_score_as_the_evaluation_did(command, trained, scenes, tmp_path):
    data = write_layout("wsol_boxes", scenes, tmp_path / "data")
    evaluated = command(
        "evaluate", "--model", trained, "--data", data, "--out", tmp_path / "a", "--save_scoremaps", "true"
    ).results
    flags = (
        "--metadata_root",
        next(data.glob("metadata/*")),
        "--cam_curve_interval",
        0.001,
        "--threshold",
        evaluated["threshold"],
    )
    scored = command(
        "score", "--scoremap_root", tmp_path / "a/scoremaps", "--out", tmp_path / "b", *flags
    ).results
    assert all(
        scored[key] == evaluated[key]
        for key in ("images", "gt_known", "max_box_acc", "max_box_acc_v2", "centre_box")
    )


def test_known_answer_of_a_centred_gaussian(command, real_data, tmp_path):
    pets = real_data / "pets_masks"
    y, x = np.mgrid[:224, :224] - 111.5
    gaussian = np.exp(-(x**2 + y**2) / (2 * 56**2))
    np.save(tmp_path / "one.npy", (gaussian - gaussian.min()) / np.ptp(gaussian))
    for name in (pets / "metadata/OpenImages/test/image_ids.txt").read_text().split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "one.npy", tmp_path / f"{name}.npy")
    roots = "--scoremap_root", tmp_path, "--metadata_root", pets / "metadata", "--mask_root", pets / "dataset"
    results = command(
        "score",
        *roots,
        "--dataset_name",
        "OpenImages",
        "--cam_curve_interval",
        0.001,
        "--out",
        tmp_path / "out",
    ).results
    assert results["pxap"] == results["localization"] == pytest.approx(72.7119, abs=0.001)


def test_several_processes_give_one_processes_results_and_errors(command, tmp_path, monkeypatch):
    maps = write_maps(tmp_path / "maps", 9)
    flags = "score", "--scoremap_root", maps, "--metadata_root", maps, "--out"
    alone = command(*flags, tmp_path / "alone").results
    monkeypatch.setattr("ccl.commands.score.BATCH", 2)
    monkeypatch.setattr("ccl.commands.score.cores_per_rank", lambda: 3)
    assert command(*flags, tmp_path / "shared").results == alone
    assert len({(tmp_path / out / "per_image.jsonl").read_text() for out in ("alone", "shared")}) == 1
    (maps / "6.jpg.npy").unlink()
    assert command(*flags, tmp_path / "shared").refused("6.jpg.npy is missing")
