"""The generated scenes, written again in every layout. Nothing here uses the readers under test."""

import csv
import io
import json
import random
import shutil
import tarfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

SHARD_IMAGES = 25


class Scene(NamedTuple):
    path: Path
    name: str  # train/star/0003.jpg
    split: str
    kind: str
    label: int
    box: tuple[int, int, int, int]
    size: tuple[int, int]
    mask: Path

    @property
    def stem(self):
        """Unique in the whole data set."""
        return self.name.removesuffix(".jpg").replace("/", "_")

    @property
    def extents(self):
        x0, y0, x1, y1 = self.box
        return x0, y0, x1 - x0, y1 - y0


def write_layout(name, source_scenes, folder):
    """Write the scenes to `folder` in one of LAYOUTS, and return the path for --data.

    Labels and boxes are the same in all. `cub` and `ilsvrc` have no place for the validation images
    and leave them out, and `ilsvrc` holds the test images as `val`.
    """
    LAYOUTS[name](read_scenes(Path(source_scenes)), Path(folder))
    return Path(folder)


def read_scenes(source):
    kinds = sorted(path.name for path in (source / "train").iterdir())
    scenes = []
    for name, *box in list(csv.reader((source / "boxes.csv").read_text().splitlines()))[1:]:
        split, kind, _ = name.split("/")
        with Image.open(source / name) as image:
            truth = tuple(map(int, box)), image.size, (source / "masks" / name).with_suffix(".png")
        scenes.append(Scene(source / name, name, split, kind, kinds.index(kind), *truth))
    return scenes


def place(path):
    """`path`, once its folder exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_rows(path, rows, separator=","):
    place(path).write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), encoding="utf-8")


def write_tar(path, members):
    with tarfile.open(place(path), "w") as shard:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))


def write_voc(path, size, objects):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    items = [
        f"<object><name>{name}</name><bndbox>{corners.format(*box)}</bndbox></object>"
        for name, box in objects
    ]
    frame = "<size><width>{}</width><height>{}</height></size>".format(*size)
    place(path).write_text("\n".join(["<annotation>", frame, *items, "</annotation>\n"]), encoding="utf-8")


def wnid(label):
    return f"n{label + 1:08d}"


def _kinds(scenes):
    return sorted({scene.kind for scene in scenes})


def _by_split(scenes):
    return {split: [s for s in scenes if s.split == split] for split in ("train", "val", "test")}.items()


def _folders(scenes, folder):
    for scene in scenes:
        shutil.copyfile(scene.path, place(folder / scene.name))


def _csv(scenes, folder):
    _folders(scenes, folder)
    write_rows(folder / "boxes.csv", [("file", "x0", "y0", "x1", "y1"), *((s.name, *s.box) for s in scenes)])


def _voc(scenes, folder):
    _folders(scenes, folder)
    for scene in scenes:
        path = (folder / "annotations" / scene.name).with_suffix(".xml")
        write_voc(path, scene.size, [(scene.kind, scene.box)])


def _coco(scenes, folder):
    _folders(scenes, folder)
    for split, own in _by_split(scenes):
        document = {
            "categories": [{"id": 90 - label, "name": kind} for label, kind in enumerate(_kinds(scenes))],
            "images": [
                {"id": i, "file_name": s.name.partition("/")[2], "width": s.size[0], "height": s.size[1]}
                for i, s in enumerate(own)
            ],
            "annotations": [
                {"id": i, "image_id": i, "category_id": 90 - s.label, "bbox": s.extents}
                for i, s in enumerate(own)
            ],
        }
        place(folder / "annotations" / f"instances_{split}2027.json").write_text(json.dumps(document))


def _cub(scenes, folder):
    """Class ids have gaps, and each list has an order of its own."""
    numbered = list(enumerate((scene for scene in scenes if scene.split != "val"), 1))
    for _, scene in numbered:
        shutil.copyfile(scene.path, place(folder / "images" / scene.kind / f"{scene.stem}.jpg"))
    lists = {
        "classes": [(3 * label + 1, kind) for label, kind in enumerate(_kinds(scenes))],
        "images": [(i, f"{s.kind}/{s.stem}.jpg") for i, s in numbered],
        "image_class_labels": [(i, 3 * s.label + 1) for i, s in numbered[::-1]],
        "train_test_split": [(i, int(s.split == "train")) for i, s in numbered[7:] + numbered[:7]],
        "bounding_boxes": [(i, *map(float, s.extents)) for i, s in numbered[3:] + numbered[:3]],
    }
    for name, rows in lists.items():
        write_rows(folder / f"{name}.txt", rows, " ")


def _ilsvrc(scenes, folder):
    """Training boxes are in XML, and the test images' in the solution file."""
    images, xml = folder / "ILSVRC/Data/CLS-LOC", folder / "ILSVRC/Annotations/CLS-LOC"
    names = [(wnid(label), f"{kind}, a shape") for label, kind in enumerate(_kinds(scenes))]
    write_rows(folder / "LOC_synset_mapping.txt", names, " ")
    solutions = [("ImageId", "PredictionString")]
    for scene in scenes:
        own = wnid(scene.label)
        if scene.split == "train":
            shutil.copyfile(scene.path, place(images / "train" / own / f"{scene.stem}.JPEG"))
            write_voc(xml / "train" / own / f"{scene.stem}.xml", scene.size, [(own, scene.box)])
        elif scene.split == "test":
            shutil.copyfile(scene.path, place(images / "val" / f"{scene.stem}.JPEG"))
            solutions.append((scene.stem, "{} {} {} {} {} ".format(own, *scene.box)))
    write_rows(folder / "LOC_val_solution.csv", solutions)


def _wsol(scenes, folder, masks):
    images = folder / "dataset" / "Scenes"
    _folders(scenes, images)
    for split, own in _by_split(scenes):
        truth = [(s.name, *s.box) for s in own]
        if masks:
            truth = [(s.name, f"{s.name[:-4]}_mask.png", f"{s.name[:-4]}_ignore.png") for s in own]
            for scene, (_, mask, ignore) in zip(own, truth, strict=True):
                shutil.copyfile(scene.mask, images / mask)
                Image.new("L", scene.size).save(images / ignore)
        lists = {
            "image_ids": [(s.name,) for s in own],
            "class_labels": [(s.name, s.label) for s in own],
            "image_sizes": [] if masks else [(s.name, *s.size) for s in own],
            "localization": truth,
        }
        for name, rows in lists.items():
            write_rows(folder / "metadata" / "Scenes" / split / f"{name}.txt", rows)


def _webdataset(scenes, folder):
    """The shards are sorted by class."""
    for split, own in _by_split(scenes):
        for number, start in enumerate(range(0, len(own), SHARD_IMAGES)):
            members = {}
            for scene in own[start : start + SHARD_IMAGES]:
                members[f"{scene.stem}.cls"] = str(scene.label).encode()
                members[f"{scene.stem}.jpg"] = scene.path.read_bytes()
            write_tar(folder / f"scenes-{split}-{number:04d}.tar", members)
    write_rows(folder / "classes.txt", [(kind,) for kind in _kinds(scenes)])
    rows = [(f"{scene.stem}.jpg", *scene.box) for scene in scenes]
    write_rows(folder / "boxes.csv", [("file", "x0", "y0", "x1", "y1"), *rows])


LAYOUTS = {
    "folders": _folders,
    "csv": _csv,
    "voc": _voc,
    "coco": _coco,
    "cub": _cub,
    "ilsvrc": _ilsvrc,
    "wsol_boxes": partial(_wsol, masks=False),
    "wsol_masks": partial(_wsol, masks=True),
    "webdataset": _webdataset,
}


def photo(path, size=(40, 30), kind="JPEG"):
    """Write a small image that differs from the one at any other path."""
    pixels = random.Random(str(path)).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, pixels).save(place(path), kind)
    return path


def photos(folder, *names):
    for name in names:
        photo(folder / name)
    return folder


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), encoding="utf-8")
