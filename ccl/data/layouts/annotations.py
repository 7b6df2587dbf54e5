"""Boxes from Pascal VOC XML, COCO JSON and CSV files."""

import json
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from ccl.data.layouts.lists import OtherFileError, box, frame, posix, table
from ccl.data.samples import Box, Listing, folded
from ccl.errors import UserError

_FILE = "file|filename|filepath|path|image|imagename|imagepath|imageid|name"
_CORNERS = (
    (_FILE, "x0|xmin|left", "y0|ymin|top", "x1|xmax|right", "y1|ymax|bottom"),
    (_FILE, "x1", "y1", "x2", "y2"),
)
_EXTENTS = (_FILE, "x|x0|x1|xmin|left", "y|y0|y1|ymin|top", "w|width", "h|height")
_CLASS = "class|label|category|classname"
CSV_HEADERS = tuple(header for plain in (*_CORNERS, _EXTENTS) for header in ((*plain, _CLASS), plain))

Objects = list[tuple[str | None, Box]]  # class name, if given, and box


class Annotation(NamedTuple):
    """The objects that one file gives for one image."""

    place: str
    image: str  # as the file spells it
    objects: Objects
    frame: tuple[float, float] | None = None
    fault: str | None = None  # why the file could not be read


def own_boxes(objects: Objects, own: str, classes: Container[str]) -> tuple[Box, ...]:
    """The boxes named as the image's class or, failing that, those not named as another of `classes`.

    `own` and `classes` are folded names.
    """
    named = [(folded(name or ""), corners) for name, corners in objects]
    exact = tuple(corners for name, corners in named if name == own)
    return exact or tuple(corners for name, corners in named if name not in classes)


def read_voc(path: Path) -> Annotation:
    """There is a file for each image, so a damaged one is that image's fault rather than an error."""
    try:
        tree = ElementTree.parse(path).getroot()
        objects: Objects = []
        for number, item in enumerate(tree.findall("{*}object"), 1):
            corners = [item.findtext("{*}bndbox/{*}" + key) for key in ("xmin", "ymin", "xmax", "ymax")]
            objects.append((item.findtext("{*}name", "").strip(), box(f"object {number}", corners)))
        size = frame("size", [tree.findtext("{*}size/{*}" + key, "").strip() for key in ("width", "height")])
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        return Annotation(str(path), path.stem, [], fault=f"bad box file: {error}")
    return Annotation(str(path), path.stem, objects, size)


def read_coco(listing: Listing, path: Path) -> Iterator[Annotation]:
    """Nothing if the file is some other kind of JSON."""
    try:
        document = json.loads(listing.text(path))
    except json.JSONDecodeError as error:
        raise OtherFileError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from error
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        return
    try:
        names = {str(kind["id"]): str(kind["name"]).strip() for kind in document.get("categories") or []}
        objects: dict[str, Objects] = {str(image["id"]): [] for image in document["images"]}
        if len(objects) < len(document["images"]):
            raise UserError(f"{path}: two of its images have the same id")
        for item in document["annotations"]:
            place, image_id = f"{path}: annotation {item.get('id')}", str(item["image_id"])
            if image_id not in objects:
                raise UserError(f"{place}: `images` has no id {image_id}")
            name = names.get(str(item.get("category_id")))
            objects[image_id].append((name, box(place, item["bbox"], extents=True)))
        for image in document["images"]:
            place = f"{path}: image {image['id']}"
            size = frame(place, [image.get("width"), image.get("height")])
            yield Annotation(place, posix(image["file_name"].strip()), objects[str(image["id"])], size)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"an entry lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} does not follow the COCO format: {fault}") from error


def read_csv(listing: Listing, path: Path) -> Iterator[Annotation]:
    place = None
    for place, row in table(listing, path, CSV_HEADERS):
        image, *cells = list(row.values())[:5]
        if any(cells):  # an image may be listed without a box
            yield Annotation(place, posix(image), [(row.get("class"), box(place, cells, extents="w" in row))])
    if place is None:
        listing.note(listing.relative(path), "it has a header but no rows")
