import csv
import json
import shutil

import numpy as np
import pytest

from ccl.data import layouts
from ccl.data.images import read_mask, read_sample
from ccl.data.index import load_index
from ccl.data.splits import assign_roles, left_out, require_whole
from ccl.errors import UserError
from tests.data.builders import (
    LAYOUTS,
    edit,
    photo,
    photos,
    place,
    read_scenes,
    wnid,
    write_layout,
    write_rows,
    write_tar,
    write_voc,
)  # fmt: skip

HEADER = ("file", "x0", "y0", "x1", "y1")
PETS = [f"{split}/{kind}/1.jpg" for split in ("train", "test") for kind in ("cat", "dog")]


def boxes(index):
    return {sample.name: sample.boxes for split in index.splits.values() for sample in split if sample.boxes}


def sizes(index):
    return {name: len(split) for name, split in index.splits.items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_samples(name, scenes, tmp_path):
    index = load_index(write_layout(name, scenes, tmp_path))
    source = read_scenes(scenes)
    kinds = sorted({scene.kind for scene in source})
    assert index.classes == ([wnid(label) for label in range(5)] if name == "ilsvrc" else kinds)
    assert index.problems == []
    roles = assign_roles(index, 0)
    for role in ("train", "val", "test"):
        if role == "val" and name in ("cub", "ilsvrc"):
            assert roles.val is None
            continue
        found = {read_sample(index.root, sample): sample for sample in getattr(roles, role)}
        expected = [scene for scene in source if scene.split == role]
        assert len(getattr(roles, role)) == len(expected)
        for scene in expected:
            sample = found[scene.path.read_bytes()]
            assert (sample.label, sample.frame) == (scene.label, scene.size)
            assert sample.boxes == (() if name in ("folders", "wsol_masks") else (scene.box,))
            masks = [(index.root / mask).read_bytes() for mask in sample.masks]
            assert masks == [scene.mask.read_bytes()] * (name == "wsol_masks")


def test_cub_boxes_are_wsolevaluations(real_data):
    index = load_index(real_data / "CUB_200_2011")
    assert (sizes(index), len(index.classes)) == ({"train": 600, "test": 515}, 20)
    for name, split in index.splits.items():
        for file, read in {
            "localization": lambda sample: sample.boxes[0],
            "class_labels": lambda sample: (sample.label,),
            "image_sizes": lambda sample: sample.frame,
        }.items():
            rows = csv.reader((real_data / f"wsol_metadata/CUB/{name}/{file}.txt").read_text().splitlines())
            assert {s.name: read(s) for s in split} == {row[0]: tuple(map(int, row[1:])) for row in rows}


@pytest.mark.parametrize("folder", ["imagenet", "imagenet/ILSVRC"])
def test_real_ilsvrc_has_the_labels_of_pretrained_heads(real_data, folder):
    index = load_index(real_data / folder)
    assert (sizes(index), len(index.classes)) == ({"val": 200}, 1000)
    val = index.splits["val"]
    assert [val[i].label for i in range(5)] == [65, 970, 230, 809, 516]
    assert (val[0].boxes, val[0].frame) == (((111, 108, 441, 193),), (500, 375))


def test_real_masks(real_data):
    index = load_index(real_data / "pets_masks")
    assert sizes(index) == {"train": 72, "val": 18, "test": 36}
    for sample in index.splits["test"]:
        stem = sample.file.removesuffix(".jpg")
        assert (sample.masks, sample.ignore) == ((f"{stem}_mask.png",), f"{stem}_ignore.png")
        assert index.classes[sample.label] == sample.name.split("/")[1]


def test_masks_beside_class_folders(scenes):
    index = load_index(scenes)
    for sample in index.splits["test"]:
        rows, columns = np.nonzero(read_mask(index.root / sample.masks[0], 200))
        extent = (
            np.array([columns.min(), rows.min(), columns.max(), rows.max()]) * np.tile(sample.frame, 2) / 200
        )
        assert np.abs(extent - sample.boxes[0]).max() < 3


def test_ilsvrc_xml_sizes_scale_and_bad_training_boxes_stop_nothing(scenes, tmp_path):
    write_layout("ilsvrc", scenes, tmp_path)
    xml = tmp_path / "ILSVRC/Annotations/CLS-LOC/train" / wnid(0)
    write_voc(xml / "train_burst_0000.xml", (1000, 800), [(wnid(0), (10, 20, 900, 700))])
    write_voc(xml / "train_burst_0001.xml", (0, 0), [(wnid(0), (50, 50, 10, 10))])
    (xml / "train_burst_0002.xml").write_text("<annotation><obj")
    index = load_index(tmp_path)
    train = index.splits["train"]
    assert (train[0].boxes, train[0].frame) == (((10, 20, 900, 700),), (1000, 800))
    assert train[1].boxes == train[2].boxes == ()
    assert len(index.problems) == 3 and left_out(index, train, share=0) == []
    roles = assign_roles(index, 0.5)
    require_whole(index, roles.val)
    assert all(sample.boxes for sample in roles.val)


def test_cub_boxes_are_clipped_however_far_they_reach(scenes, tmp_path):
    write_layout("cub", scenes, tmp_path)
    write_rows(tmp_path / "bounding_boxes.txt", [(i, 5, 6, 400, 20) for i in range(1, 81)], " ")
    index = load_index(tmp_path)
    require_whole(index, index.splits["test"])
    assert all(sample.boxes == ((5, 6, sample.frame[0] - 1, 26),) for sample in index.splits["test"])


def test_wsolevaluation_without_its_extra_validation_images(scenes, tmp_path):
    write_layout("wsol_boxes", scenes, tmp_path)
    shutil.rmtree(tmp_path / "dataset/Scenes/val")
    index = load_index(tmp_path / "dataset/Scenes")
    roles = assign_roles(index, 0.1)
    assert sizes(index) == {"train": 60, "test": 20} and "held out" in roles.val.name
    require_whole(index, roles.test)


def test_class_folders_as_people_keep_them(tmp_path):
    photos(tmp_path, "Train/10/a.JPG", "Train/2/deep/b.jpeg", "Train/9/c.jpg", "valid/9/d.jpg", "test/e.jpg")
    for junk in ("Train/.DS_Store", "Train/2/._b.jpeg", "Train/2/Thumbs.db", "__MACOSX/Train/x.jpg"):
        place(tmp_path / junk).write_text("junk")
    (tmp_path / "Train/2/up").symlink_to("..")
    (tmp_path / "Train/7").symlink_to(photos(tmp_path / ".elsewhere", "f.jpg"))
    index = load_index(tmp_path)
    assert index.classes == ["2", "7", "9", "10"] and index.problems == []
    assert {name: [s.label for s in split] for name, split in index.splits.items()} == {
        "train": [3, 0, 1, 2],
        "val": [2],
    }


@pytest.mark.parametrize(
    ("names", "classes", "splits"),
    [
        (["bus/1.jpg", "train/1.jpg"], ["bus", "train"], {"train": 2}),
        (["masks/1.jpg", "no_masks/1.jpg"], ["masks", "no_masks"], {"train": 2}),
        (["train/masks/1.jpg", "train/none/1.jpg"], ["masks", "none"], {"train": 2}),
        (["unpacked/a/1.jpg", "unpacked/b/1.jpg"], ["a", "b"], {"train": 2}),
        (["seg_train/a/1.jpg", "seg_train/b/1.jpg", "seg_test/b/1.jpg"], ["a", "b"], {"train": 2, "test": 1}),
        (["train/a/1.jpg", "train/b/1.jpg", "test/unknown/1.jpg"], ["a", "b"], {"train": 2}),
        (
            ["train/Caf\xe9/1.jpg", "train/b/1.jpg", "test/cafe\u0301/1.jpg"],
            ["Café", "b"],
            {"train": 2, "test": 1},
        ),
    ],
)
def test_which_folders_are_classes(tmp_path, names, classes, splits):
    index = load_index(photos(tmp_path, *names))
    assert (index.classes, sizes(index), index.problems) == (classes, splits, [])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no known layout"),
        (["cat/train/1.jpg", "cat/test/1.jpg", "dog/train/1.jpg"], "split inside a class"),
        (["train/a/1.jpg", "val/a/2.jpg", "valid/a/3.jpg"], "look like the val split"),
        (["train/1.jpg"], "not in a class folder"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        load_index(photos(tmp_path, *names))


def test_a_box_never_passes_to_another_image_of_the_same_name(tmp_path):
    photos(tmp_path, "train/cat/1.jpg", "train/dog/2.jpg", "test/dog/1.jpg")
    write_rows(
        tmp_path / "boxes.csv", [HEADER, ("test/cat/1.jpg", 1, 2, 9, 9), ("C:\\x\\dog\\2.jpg", 3, 4, 9, 9)]
    )
    index = load_index(tmp_path)
    assert boxes(index) == {"train/dog/2.jpg": ((3, 4, 9, 9),)}
    with pytest.raises(UserError, match=r"boxes\.csv:2: missing file"):
        require_whole(index, index.splits["test"])


def test_a_name_that_fits_two_images_is_refused(tmp_path):
    write_rows(photos(tmp_path, *PETS) / "boxes.csv", [HEADER, ("1.jpg", 1, 2, 9, 9)])
    with pytest.raises(UserError, match=r"boxes\.csv:2: 1\.jpg could be"):
        load_index(tmp_path)


def test_only_objects_of_the_images_class_are_its_answer(tmp_path):
    objects = [("1.jpg", 1, 1, 9, 9, "person"), ("1.jpg", 2, 2, 9, 9, "Cat"), ("1.jpg", 3, 3, 9, 9, "dog")]
    objects += [("1.jpg", 4, 4, 9, 9, "cat"), ("2.jpg", 5, 5, 9, 9, "animal")]
    write_rows(photos(tmp_path, "cat/1.jpg", "dog/2.jpg") / "boxes.csv", [(*HEADER, "class"), *objects])
    index = load_index(tmp_path)
    assert boxes(index) == {"cat/1.jpg": ((2, 2, 9, 9), (4, 4, 9, 9)), "dog/2.jpg": ((5, 5, 9, 9),)}
    assert index.problems == []


@pytest.mark.parametrize(
    "xml", ["test/cat/train_a.1.xml", "test/annotations/train_a.1.xml", "Annotations/train_a.1.xml"]
)
def test_voc_files_in_their_usual_places(tmp_path, xml):
    photos(tmp_path, "train/cat/b.jpg", "train/dog/train_a.jpg", "test/cat/train_a.1.jpg")
    write_voc(tmp_path / xml, (40, 30), [("cat", (1, 2, 30, 20))])
    assert boxes(load_index(tmp_path)) == {"test/cat/train_a.1.jpg": ((1, 2, 30, 20),)}


def test_coco_ids_match_as_text_and_must_exist(tmp_path):
    document = {
        "images": [{"id": 7, "file_name": "test/dog/1.jpg"}],
        "annotations": [{"id": 1, "image_id": "7", "bbox": [1, 2, 10, 20]}],
    }
    (photos(tmp_path, *PETS) / "coco.json").write_text(json.dumps(document))
    assert boxes(load_index(tmp_path)) == {"test/dog/1.jpg": ((1, 2, 11, 22),)}
    edit(tmp_path / "coco.json", '"7"', "88")
    with pytest.raises(UserError, match="annotation 1: `images` has no id 88"):
        load_index(tmp_path)


def test_shards_with_label_gaps_extra_fields_and_a_secret_test_set(tmp_path):
    a, b = (photo(tmp_path / ".source" / name).read_bytes() for name in ("a.jpg", "b.jpg"))
    members = {"./x/a.JPG": a, "./x/a.cls": b"40\n", "./x/a.depth.png": b, "./x/._a.JPG": b"junk"}
    write_tar(tmp_path / "train/0.tar", members | {"b.1.cls": b"7", "b.1.jpg": b})
    write_tar(tmp_path / "test/0.tar", {"c.jpg": a, "c.cls": b"-1"})
    write_rows(tmp_path / "annotations/boxes.csv", [HEADER, ("b.1", 1, 2, 9, 9)])
    index = load_index(tmp_path)
    assert (index.classes, sizes(index), index.problems) == (["7", "40"], {"train": 2}, [])
    found = [(s.label, read_sample(index.root, s), s.boxes) for s in index.splits["train"]]
    assert found == [(1, a, ()), (0, b, ((1, 2, 9, 9),))]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (range(layouts.MAX_CLASSES + 1), "100,001 classes; the limit is 100,000"),
        ("abcdb", "2 classes named 'b'"),
    ],
)
def test_class_lists_are_refused_before_an_image_is_opened(scenes, tmp_path, monkeypatch, names, message):
    write_rows(write_layout("webdataset", scenes, tmp_path) / "classes.txt", [(name,) for name in names])
    monkeypatch.setattr("ccl.data.index.verify", lambda *_: pytest.fail("the images were opened"))
    with pytest.raises(UserError, match=message):
        load_index(tmp_path)
