"""Boxes from Pascal VOC XML, COCO JSON and CSV files."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from ccl.data.layouts.lists import numbers, posix, table
from ccl.data.samples import Box, Listing
from ccl.errors import UserError

_FILE = "file|filename|filepath|path|image|imagename|imagepath|imageid|name"
_CORNERS = (
    (_FILE, "x0|xmin|left", "y0|ymin|top", "x1|xmax|right", "y1|ymax|bottom"),
    (_FILE, "x1", "y1", "x2", "y2"),
)
_EXTENTS = (_FILE, "x|x0|xmin|left", "y|y0|ymin|top", "w|width", "h|height")
_CLASS = "class|label|category|classname"
CSV_HEADERS = tuple(header for plain in (*_CORNERS, _EXTENTS) for header in ((*plain, _CLASS), plain))


class Annotation(NamedTuple):
    """The objects that one file gives for one image."""

    place: str
    image: str  # as the file spells it
    objects: list[tuple[str | None, Box]]  # class name, if given, and box
    frame: tuple[float, float] | None = None


def read_voc(path: Path) -> Annotation:
    try:
        tree = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, OSError) as error:
        raise UserError(f"{path} is not readable XML: {error}") from error
    objects: list[tuple[str | None, Box]] = []
    for item in tree.findall("object"):
        corners = [item.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
        x0, y0, x1, y1 = numbers(str(path), corners, 4)
        objects.append((item.findtext("name", "").strip(), (x0, y0, x1, y1)))
    frame = _frame(str(path), tree.findtext("size/width"), tree.findtext("size/height"))
    return Annotation(str(path), path.stem, objects, frame)


def read_coco(listing: Listing, path: Path) -> Iterator[Annotation]:
    """Nothing if the file is some other kind of JSON."""
    try:
        document = json.loads(listing.text(path))
        if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
            return
        names = {category["id"]: str(category["name"]) for category in document.get("categories", [])}
        objects = defaultdict(list)
        for item in document["annotations"]:
            x, y, width, height = numbers(f"{path}: annotation {item.get('id')}", item["bbox"], 4)
            objects[item["image_id"]].append(
                (names.get(item.get("category_id")), (x, y, x + width, y + height))
            )
        for image in document["images"]:
            place = f"{path}: image {image['id']}"
            frame = _frame(place, image.get("width"), image.get("height"))
            yield Annotation(place, posix(image["file_name"]), objects[image["id"]], frame)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} does not follow the COCO format: {error!r}") from error


def read_csv(listing: Listing, path: Path) -> Iterator[Annotation]:
    for place, row in table(listing, path, CSV_HEADERS):
        image, *corners = list(row.values())[:5]
        if not any(corners):
            continue  # an image that is listed without a box
        x0, y0, x1, y1 = numbers(place, corners, 4)
        box = (x0, y0, x0 + x1, y0 + y1) if "w" in row else (x0, y0, x1, y1)
        yield Annotation(place, posix(image), [(row.get("class"), box)])


def _frame(place: str, width: str | None, height: str | None) -> tuple[float, float] | None:
    if not width or not height:
        return None
    frame = numbers(place, [width, height], 2)
    return (frame[0], frame[1]) if min(frame) > 0 else None
