from collections import Counter

import pytest

from ccl.data.index import load_index
from ccl.data.splits import assign_roles, left_out, require_whole
from ccl.errors import UserError
from tests.data.builders import photos, write_layout, write_rows


def names(split):
    return {sample.name for sample in split}


def numbered(folder, **counts):
    return [f"{folder}{kind}/{i}.jpg" for kind, count in counts.items() for i in range(count)]


@pytest.mark.parametrize(
    ("present", "val_from", "test_from"),
    [
        ("train val test", "val", "test"),
        ("train test", "train", "test"),
        ("train val", "train", "val"),
        ("train", "train", "train"),
    ],
)
def test_roles_never_share_an_image(tmp_path, present, val_from, test_from):
    everything = [name for split in present.split() for name in numbered(f"{split}/", a=10, b=10)]
    roles = assign_roles(load_index(photos(tmp_path, *everything)), 0.2)
    assert sorted(s.name for split in (roles.train, roles.val, roles.test) for s in split) == sorted(
        everything
    )
    for split, source in ((roles.train, "train"), (roles.val, val_from), (roles.test, test_from)):
        assert {name.split("/")[0] for name in names(split)} == {source}


def test_a_lone_val_is_the_test_split_even_with_no_holdout(tmp_path):
    photos(tmp_path, *numbered("train/", a=3, b=3), "val/a/0.jpg", "test/unlabelled.jpg")
    roles = assign_roles(load_index(tmp_path), 0)
    assert (len(roles.train), roles.val, names(roles.test)) == (6, None, {"val/a/0.jpg"})


def test_the_holdout_is_stratified_annotated_and_stable(tmp_path):
    images = numbered("train/", a=300, b=50, c=20, d=1)
    boxed = images[::2]
    held = []
    for folder in (tmp_path / "one", tmp_path / "two"):
        photos(folder, *images, "test/a/0.jpg")
        write_rows(
            folder / "boxes.csv", [("file", "x", "y", "w", "h"), *((name, 1, 1, 9, 9) for name in boxed)]
        )
        held.append(names(assign_roles(load_index(folder), 0.1).val))
    assert Counter(name.split("/")[1] for name in held[0]) == {"a": 25, "b": 5, "c": 2}
    assert held[0] == held[1] <= set(boxed)
    photos(folder, "train/a/00.jpg")
    assert names(assign_roles(load_index(folder), 0.1).val) == held[0]
    assert names(assign_roles(load_index(folder), 0.2).val) > held[0]


def test_a_held_out_test_split_does_not_depend_on_the_holdout(tmp_path):
    index = load_index(photos(tmp_path, *numbered("", a=30, b=20)))
    first, second = (names(assign_roles(index, holdout).test) for holdout in (0, 0.5))
    assert first == second and len(first) == 5


def test_bad_training_images_are_left_out_up_to_the_share(tmp_path, capsys):
    photos(tmp_path, *numbered("train/", a=50, b=50), "test/a/0.jpg")
    bad = numbered("train/", a=7)
    for name in bad:
        (tmp_path / name).write_bytes(b"")
    index = load_index(tmp_path)
    assert left_out(index, index.splits["train"], 0.075) == bad
    said = capsys.readouterr().err
    assert "7 training image(s)" in said and all(f"{name}: empty file" in said for name in bad)
    assert not names(assign_roles(index, 0.5).val) & set(bad)
    require_whole(index, index.splits["test"])
    with pytest.raises(UserError, match=r"7 training images .* --loader\.max_bad_share"):
        left_out(index, index.splits["train"], 0.065)


@pytest.mark.parametrize("others", [["test/a/0.jpg"], []])
def test_test_images_without_a_class_stop_the_evaluation(tmp_path, others):
    index = load_index(
        photos(tmp_path, *numbered("train/", a=5, b=5), "test/x/0.jpg", "test/y/0.jpg", *others)
    )
    with pytest.raises(UserError, match=r"test/x/0\.jpg: unknown label"):
        require_whole(index, assign_roles(index, 0).test)


@pytest.mark.parametrize(
    ("layout", "file"),
    [("csv", "test/disc/0001.jpg"), ("csv", "val/disc/0001.jpg"), ("webdataset", "scenes-train-0001.tar")],
)
def test_a_truncated_evaluation_image_or_shard_is_an_error_before_training(
    scenes, tmp_path, command, layout, file
):
    path = write_layout(layout, scenes, tmp_path / "data") / file
    path.write_bytes(path.read_bytes()[:2048])
    outcome = command(
        "train",
        "--recipe",
        "demo",
        "--train.batch_size",
        12,
        "--data",
        tmp_path / "data",
        "--out",
        tmp_path / "run",
    )
    assert outcome.refused(file, "truncated")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_an_empty_class_is_named(tmp_path, capsys):
    photos(tmp_path, *numbered("", a=2, b=2))
    (tmp_path / "c").mkdir()
    index = load_index(tmp_path)
    assert left_out(index, index.splits["train"], 0.01) == [] and index.classes == ["a", "b"]
    assert capsys.readouterr().err == "Going on despite c: empty class folder\n"
