import io
import shutil
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from ccl.data.images import BadImageError, decode
from ccl.data.index import load_index
from ccl.evaluation.scoremaps import save_scoremap
from tests.data.builders import edit, photo, photos, write_layout, write_rows, write_tar, write_voc


def assert_lists(outcome, expected):
    """Exactly these problems: the end of each one's file, and words of its reason."""
    problems = outcome.results["problems"]
    for file, reason in expected.items():
        assert any(p["file"].endswith(file) and reason in p["reason"] for p in problems), (file, problems)
    assert outcome.status == 1 and len(problems) == len(expected), problems


def png_header(width, height):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT"
    packed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(packed)


@pytest.fixture
def check(command, tmp_path):
    return lambda data: command("check", "--data", data, "--out", tmp_path / "out")


def test_clean_data(scenes, check):
    status, _, results = check(scenes)
    assert (status, results["layout"], results["classes"], results["problems"]) == (0, "folders", 5, [])
    assert (
        results["splits"]
        == results["with_boxes"]
        == results["with_masks"]
        == {"train": 60, "val": 10, "test": 20}
    )


@pytest.mark.parametrize("name", ["CUB_200_2011", "imagenet", "pets_masks"])
def test_the_real_sets_are_clean(real_data, check, name):
    status, _, results = check(real_data / name)
    assert (status, results["problems"]) == (0, [])


def test_the_sample_shows_a_box_where_it_is(tmp_path, check):
    for name in ("a/1.png", "b/2.png"):
        Image.new("RGB", (96, 48), "red" if "1" in name else "blue").save(photo(tmp_path / "data" / name))
    write_rows(tmp_path / "data/boxes.csv", [("file", "x", "y", "w", "h"), ("a/1.png", 10, 20, 50, 10)])
    assert check(tmp_path / "data").status == 0
    rows, columns = np.nonzero(
        (np.asarray(Image.open(tmp_path / "out/sample.png"))[:192, :192] == 255).all(-1)
    )
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (20, 80, 120, 120)


def test_every_bad_image_is_listed(scenes, tmp_path, check):
    data = write_layout("folders", scenes, tmp_path / "data")
    whole = (data / "train/disc/0000.jpg").read_bytes()
    png = photo(tmp_path / "whole.png", kind="PNG").read_bytes()
    faults = {
        "train/disc/empty.jpg": (b"", "empty"),
        "train/disc/cut.jpg": (whole[:-500], "truncated"),
        "train/disc/cut.png": (png[:-500], "truncated"),
        "train/disc/page.jpg": (b"<html>404</html>", "not an image"),
        "train/disc/phone.HEIC": (b"\0\0\0\x18ftypheic", "supported format"),
        "val/disc/large.png": (png_header(13_000, 13_000), "oversized"),
        "val/disc/huge.png": (png_header(10**5, 10**5), "oversized"),
        "train/star/copy.jpg": (whole, "duplicate of train/disc/0000.jpg"),
        "test/disc/leak.jpg": (whole, "in two splits"),
        "test/stray.jpg": (png, "unknown label"),
    }
    for name, (content, _) in faults.items():
        (data / name).write_bytes(content)
    (data / "test/disc/link.jpg").symlink_to("nowhere")
    photos(data, "test/cone/1.jpg", "extra/disc/1.jpg")
    others = {"test/disc/link.jpg": "missing", "test/cone/1.jpg": "unknown label", "extra": "not read"}
    assert_lists(check(data), {name: reason for name, (_, reason) in faults.items()} | others)


def test_every_bad_box_and_mask_is_listed(tmp_path, check):
    boxes = {
        "inverted": (20, 5, 10, 9),
        "outside": (45, 5, 60, 9),
        "overflows": (5, 5, 80, 9),
        "shares": (0.1, 0.2, 0.7, 0.9),
        "no area": (0, 0, 0, 0),
    }
    others = "resized", "rotated", "other", "edge", "broken", "wide", "blank"
    data = photos(tmp_path / "data", "b/1.jpg", *(f"a/{name}.jpg" for name in (*boxes, *others)))
    rows = [
        (f"a/{name}.jpg", *box)
        for name, box in (boxes | {"edge": (-1, 0, 41, 30), "gone": (1, 1, 9, 9)}).items()
    ]
    write_rows(data / "boxes.csv", [("file", "x0", "y0", "x1", "y1"), *rows])
    for name, size, kind in (
        ("resized", (80, 60), "a"),
        ("rotated", (30, 40), "a"),
        ("other", (40, 30), "b"),
    ):
        write_voc(data / f"a/{name}.xml", size, [(kind, (1, 1, 9, 9))])
    write_voc(data / "a/broken.xml", (40, 30), [("a", (1, "x", 9, 9))])
    photo(data / "masks/a/wide.png", (90, 30), "PNG").with_name("blank.png").touch()
    expected = {f"a/{name}.jpg": name for name in boxes} | {
        "boxes.csv:8": "missing file",
        "a/resized.jpg": "size mismatch: listed as 80 x 60, but 40 x 30",
        "a/rotated.jpg": "rotated",
        "a/other.jpg": "another class",
        "a/broken.xml": "object 1: expected 4 plain numbers",
        "masks/a/wide.png": "size mismatch",
        "masks/a/blank.png": "empty",
    }
    assert_lists(check(data), expected)
    kept = {sample.name: sample.boxes for sample in load_index(data).splits["train"] if sample.boxes}
    assert kept == {"a/edge.jpg": ((0, 0, 39, 29),), "a/resized.jpg": ((1, 1, 9, 9),)}


def test_faults_in_cubs_lists(scenes, tmp_path, check):
    data = write_layout("cub", scenes, tmp_path / "data")
    (data / "images/disc/test_disc_0000.jpg").unlink()
    edit(data / "image_class_labels.txt", "80 13", "80 2")
    edit(data / "images.txt", "train_burst_0001", "train_burst_0000")
    edit(data / "images.txt", "test_burst_0001", "train_burst_0002")
    expected = {"test_disc_0000.jpg": "missing", "test_star_0003.jpg": "unknown label 2"}
    assert_lists(
        check(data), expected | {"train_burst_0000.jpg": "twice", "train_burst_0002.jpg": "in two splits"}
    )


def test_faults_in_ilsvrcs_lists(scenes, tmp_path, check):
    val = write_layout("ilsvrc", scenes, tmp_path / "data") / "ILSVRC/Data/CLS-LOC/val"
    (val / "test_disc_0000.JPEG").rename(val / "new.JPEG")
    edit(tmp_path / "data/LOC_val_solution.csv", "n00000001", "n00000099")
    expected = {
        "test_disc_0000.JPEG": "missing",
        "new.JPEG": "unknown label",
        "test_burst_0000.JPEG": "n00000099",
    }
    assert_lists(check(tmp_path / "data"), expected)


def test_faults_in_wsolevaluations_lists(scenes, tmp_path, check):
    lists = write_layout("wsol_boxes", scenes, tmp_path / "data") / "metadata/Scenes/test"
    edit(lists / "class_labels.txt", "burst/0000.jpg,0", "burst/0000.jpg,9")
    edit(lists / "image_sizes.txt", "burst/0001.jpg,", "burst/0001.jpg,1")
    edit(lists / "localization.txt", "burst/0002.jpg", "burst/other.jpg")
    expected = {"0000.jpg": "unknown label 9", "0001.jpg": "size mismatch", "0002.jpg": "no box"}
    assert_lists(check(tmp_path / "data"), expected)


def test_faults_in_shards(tmp_path, check):
    a, b, c = (photo(tmp_path / f"{name}.jpg").read_bytes() for name in "abc")
    members = {
        "a.jpg": a,
        "a.cls": b"0",
        "b.jpg": b[:-99],
        "b.cls": b"1",
        "c.jpg": c,
        "c.cls": b"cat",
        "d.cls": b"0",
    }
    write_tar(tmp_path / "data/0.tar", members)
    (tmp_path / "data/1.tar").write_bytes(
        (tmp_path / "data/0.tar").read_bytes()[:512] + a.ljust(-(-len(a) // 512) * 512)
    )
    expected = {"b.jpg": "truncated", "c.jpg": "unknown label", "d.cls": "missing", "1.tar": "truncated"}
    assert_lists(check(tmp_path / "data"), expected)


@pytest.mark.parametrize("layout", ["cub", "wsol_boxes", "webdataset"])
def test_listed_paths_cannot_lead_score_maps_out_of_their_folder(scenes, tmp_path, layout):
    data = write_layout(layout, scenes, tmp_path / "data")
    content = photo(data / "escape.jpg").read_bytes()
    if layout == "cub":
        edit(data / "images.txt", "burst/test_burst_0000.jpg", "../escape.jpg")
        edit(data / "images.txt", "burst/test_burst_0001.jpg", str(data / "escape.jpg"))
    elif layout == "wsol_boxes":
        for path in data.glob("metadata/Scenes/test/*"):
            edit(path, "test/burst/0000.jpg", "..\\..\\escape.jpg")
    else:
        keys = "../../escape", str(tmp_path / "escape")
        write_tar(
            data / "test-9.tar",
            {f"{k}.{end}": v for k in keys for end, v in (("jpg", content), ("cls", b"0"))},
        )
    index = load_index(data)
    assert any("leads out" in problem.reason and problem.spoils for problem in index.problems)
    out = tmp_path / "deep/er/out"
    for sample in index.splits["test"]:
        save_scoremap(out, sample.name, np.zeros((2, 2)))
    shutil.rmtree(out)
    assert not list(tmp_path.rglob("*.npy"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"])
def test_a_damaged_file_decodes_or_is_a_bad_image(kind):
    rng, file, decoded = np.random.default_rng(0), io.BytesIO(), 0
    Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(file, kind)
    for _ in range(60):
        damaged = np.frombuffer(file.getvalue(), np.uint8).copy()
        damaged[rng.integers(0, 150, 2)] = rng.integers(0, 256, 2)
        with suppress(BadImageError):
            decoded += decode(damaged[: rng.choice([len(damaged), 200])].tobytes()).mode == "RGB"
    assert decoded < 60
