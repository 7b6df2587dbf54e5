"""Lists and tables as people save them."""

import re
import unicodedata

import pytest

from ccl.data.index import load_index
from ccl.data.layouts import read_layout
from ccl.errors import UserError
from tests.data.builders import edit, photos, write_layout

RESAVED = {
    "crlf and bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "  \n \n"),
    "no final newline": str.rstrip,
}


@pytest.mark.parametrize(
    "layout", ["cub", "ilsvrc", "csv", "coco", "voc", "wsol_boxes", "wsol_masks", "webdataset"]
)
def test_resaved_files_read_like_clean_ones(layout, scenes, tmp_path):
    clean = read_layout(write_layout(layout, scenes, tmp_path))[1]
    texts = {
        path: path.read_text()
        for path in tmp_path.rglob("*")
        if path.suffix in (".txt", ".csv", ".json", ".xml")
    }
    assert texts
    tabs = {"cub": " ", "ilsvrc": " ", "csv": ",", "wsol_boxes": ",", "wsol_masks": ","}.get(layout, "\t")
    for name, change in (RESAVED | {"tabs": lambda text: text.replace(tabs, "\t")}).items():
        for path, text in texts.items():
            path.write_text(change(text), encoding="utf-8", newline="")
        listing = read_layout(tmp_path)[1]
        assert (listing.classes, listing.splits, listing.problems) == (clean.classes, clean.splits, []), name


@pytest.mark.parametrize(
    "text",
    [
        "file,x0,y0,x1,y1\ncat/été 1.jpg,1.5,2,11.5,22",
        "My boxes\n\nFile Name;X Min;Y Min;X Max;Y Max\ncat\\ÉTÉ 1.JPG;1,5;2;11,5;22\n;;;;",
        'width,height,ymax,xmax,ymin,xmin,"image"\n40,30,22,11.5,2,1.5,"été 1"',
        "path\tx\ty\tw\th\n./cat/été 1.jpg\t1.5\t2\t10\t20\npath\tx\ty\tw\th\ndog/2.jpg\t\t\t\t",
        "image_id | x1 | y1 | x2 | y2\n/home/me/cat/été 1.jpg | 1.5 | 2 | 11.5 | 22",
        "name,x1,y1,width,height\nété 1.jpg,1.5,2,10,20",
    ],
)
def test_box_tables(tmp_path, text):
    photos(tmp_path, unicodedata.normalize("NFD", "cat/été 1.jpg"), "dog/2.jpg")
    (tmp_path / "boxes.csv").write_text(text, encoding="utf-8")
    index = load_index(tmp_path)
    assert [sample.boxes for sample in index.splits["train"]] == [((1.5, 2, 11.5, 22),), ()]
    assert index.problems == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat/1.jpg,1,2,3,4", "has no header row"),
        (b"file,x0,y0,x1,y1\n\ncat/1.jpg,1,2,n/a,4", "boxes.csv:3: expected 4 plain numbers"),
        (b"file,x0,y0,x1,y1\ncat/1.jpg,1,2,nan,4", "boxes.csv:2: expected 4 plain numbers"),
        (b"file;x0;y0;x1;y1\ncat/1.jpg;1;2;1,200;4", "boxes.csv:2: expected 4 plain numbers"),
        (b"file,x0,y0,x1,y1\ncat/1.jpg,1,5,2,11,22", "boxes.csv:2: more cells than the header"),
        ("file,x0,y0,x1,y1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_unclear_box_tables_are_refused(tmp_path, content, message):
    (photos(tmp_path, "cat/1.jpg", "dog/2.jpg") / "boxes.csv").write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        load_index(tmp_path)


@pytest.mark.parametrize(
    ("layout", "file", "first_line", "message"),
    [
        ("cub", "classes.txt", "id name", ":1: expected 1 plain number"),
        ("cub", "classes.txt", "1 other", ":2: 1 is listed twice"),
        ("ilsvrc", "LOC_synset_mapping.txt", "Classes", ":1: expected a wnid"),
        ("wsol_boxes", "metadata/Scenes/test/class_labels.txt", "image,label", ":1: expected 1 plain number"),
        (
            "wsol_boxes",
            "metadata/Scenes/test/class_labels.txt",
            "test/burst/0000.jpg,3",
            ":2: test/burst/0000.jpg is",
        ),
    ],
)
def test_a_stray_line_is_refused_with_its_place(scenes, tmp_path, layout, file, first_line, message):
    edit(write_layout(layout, scenes, tmp_path) / file, "", first_line + "\n")
    with pytest.raises(UserError, match=re.escape(file + message)):
        load_index(tmp_path)


@pytest.mark.parametrize(
    ("layout", "image", "lists"),
    [
        ("cub", "images/burst/test_burst_0000.jpg", "images.txt"),
        ("wsol_boxes", "dataset/Scenes/test/burst/0000.jpg", "metadata/Scenes/test/*.txt"),
    ],
)
def test_spaces_and_accents_in_listed_names(scenes, tmp_path, layout, image, lists):
    old = write_layout(layout, scenes, tmp_path) / image
    new = old.rename(old.with_name("grèbe à cou noir.jpg"))
    for path in tmp_path.glob(lists):
        edit(path, f"burst/{old.name}", f"burst/{new.name}")
    index = load_index(tmp_path)
    first = index.splits["test"][0]
    assert index.problems == [] and tmp_path / first.file == new and first.boxes
