import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import ccl

SCENE = "test/star/0001.jpg"


@pytest.fixture(scope="module")
def localizer(trained):
    return ccl.load(trained)


def iou(a, b):
    return float(box_iou(torch.tensor([a]), torch.tensor([b])))


def test_boxes_are_in_the_photos_own_pixels(localizer, scenes):
    with (scenes / "boxes.csv").open() as file:
        truths = {str(scenes / name): list(map(int, box)) for name, *box in list(csv.reader(file))[1:]}
    found = localizer.locate(scenes / "val")
    assert len(found) == 10 and np.median([iou(one.box, truths[one.file]) for one in found]) > 0.55
    photo = Image.open(found[0].file)
    (stretched,) = localizer.locate([photo.resize((photo.width * 5, photo.height))])
    assert stretched.file is None and stretched.label == found[0].label
    assert iou(stretched.box, np.multiply(found[0].box, [5, 1, 5, 1]).tolist()) > 0.9
    assert stretched.heatmap.shape == (photo.height, 5 * photo.width) and 0 <= stretched.heatmap.min() < 0.05


def test_every_encoding_of_a_photo_gives_its_box(localizer, scenes, tmp_path):
    photo = Image.open(scenes / SCENE)
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif, quality=95)
    photo.save(tmp_path / "lossless.webp", lossless=True)
    photo.quantize().save(tmp_path / "palette.png")
    photo.convert("RGBA").save(tmp_path / "alpha.png")
    photo.convert("CMYK").save(tmp_path / "cmyk.JPG", quality=95)
    (expected,) = localizer.locate(photo)
    turned = Image.open(tmp_path / "turned.jpg")
    for found in localizer.locate([tmp_path, turned]):
        assert found.size == photo.size and iou(found.box, expected.box) > 0.85, found
    assert turned.size == photo.size[::-1]  # the caller's image is left as it was


def test_sixteen_bits_and_transparency_look_as_in_a_viewer(localizer, scenes, tmp_path):
    grey = Image.open(scenes / SCENE).convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.merge("LA", [grey, Image.new("L", grey.size)]).save(tmp_path / "clear.png")
    found = localizer.locate([tmp_path / "deep.png", tmp_path / "clear.png"])
    expected = localizer.locate([grey, Image.new("RGB", grey.size, "white")])
    assert [(one.box, one.score) for one in found] == [(one.box, one.score) for one in expected]


def test_extreme_sizes_and_odd_files(command, trained, real_data, tmp_path):
    sizes = {"dot": (1, 1), "thread": (1, 3000), "strip": (9000, 2), "huge": (6000, 4500)}
    for name, size in sizes.items():
        Image.effect_noise((8, 8), 60).resize(size).save(tmp_path / f"{name}.jpg")
    inputs = *tmp_path.glob("*.jpg"), real_data / "odd_images"
    outcome = command("locate", "--model", trained, "--out", tmp_path / "out", *inputs)
    assert outcome.status == 0 and len(outcome.results["predictions"]) == 11
    for row in outcome.results["predictions"]:
        (x0, y0, x1, y1), (width, height) = row["box"], row["size"]
        assert 0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height
        assert Image.open(tmp_path / "out" / row["overlay"]).size == (width, height) or width > 4096
    upright, turned = (row for row in outcome.results["predictions"] if "Landscape" in row["file"])
    assert upright["size"] == turned["size"]


def test_an_unreadable_file_is_named_and_the_rest_are_done(command, localizer, trained, scenes, tmp_path):
    (tmp_path / "cut.jpg").write_bytes((scenes / SCENE).read_bytes()[:2000])
    inputs = [tmp_path / "cut.jpg", scenes / SCENE, tmp_path / "absent.jpg"]
    outcome = command("locate", "--model", trained, "--out", tmp_path / "out", *inputs)
    assert outcome.status == 1 and [row["file"] for row in outcome.results["predictions"]] == [str(inputs[1])]
    assert [row["file"] for row in outcome.results["problems"]] == [str(inputs[0]), str(inputs[2])]
    with pytest.raises(ccl.UnreadableError, match=r"cut\.jpg: truncated") as caught:
        localizer.locate(inputs)
    assert [list(found.box) for found in caught.value.locations] == [outcome.results["predictions"][0]["box"]]


def test_inputs_with_one_name_keep_their_own_outputs(command, trained, scenes, tmp_path):
    photos = tmp_path / "photos"
    shutil.copytree(scenes / "val/disc", photos)
    shutil.copy(scenes / SCENE, photos / "0000.png")
    inputs = photos, scenes / "val/star/0000.jpg", scenes / "test/star/0000.jpg"
    for _ in range(2):  # the second time, the first one's overlays lie among the inputs
        rows = command(
            "locate", "--model", trained, "--out", photos / "out", "--heatmaps", "true", *inputs
        ).results["predictions"]
        assert (
            len(rows)
            == len(list(photos.glob("out/overlays/**/*.jpg")))
            == len(list(photos.glob("out/heatmaps/**/*.png")))
            == 5
        )
    coco = json.loads((photos / "out/coco.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    for row, image, annotation in zip(rows, coco["images"], coco["annotations"], strict=True):
        x, y, width, height = annotation["bbox"]
        assert [x, y, x + width, y + height] == row["box"] and names[annotation["category_id"]] == row[
            "label"
        ]
        assert (image["id"], image["file_name"]) == (annotation["image_id"], row["file"])


@pytest.mark.download
def test_a_pretrained_classifier_names_its_classes(real_data):
    (found,) = ccl.load("resnet18.tv_in1k").locate(real_data / "odd_images/Abyssinian_5.jpg")
    assert found.label in ("Egyptian cat", "tabby", "tiger cat", "lynx", "cougar")


def test_the_exported_model_gives_the_same_scores_and_heatmap(command, trained, scenes, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert command("export", "--model", trained, "--out", tmp_path / "model.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    photo = Image.open(scenes / SCENE).resize((48, 48), Image.BILINEAR)
    (scores,), (heatmap,) = session.run(None, {"images": np.float32(photo).transpose(2, 0, 1)[None] / 255})
    (expected,) = ccl.load(trained, device="cpu").locate(photo)
    assert (
        json.loads(session.get_modelmeta().custom_metadata_map["classes"])[scores.argmax()] == expected.label
    )
    assert (
        scores.max() == pytest.approx(expected.score, abs=1e-4)
        and np.abs(heatmap - expected.heatmap).max() < 0.03
    )
    assert b"network.py" not in (tmp_path / "model.onnx").read_bytes()
