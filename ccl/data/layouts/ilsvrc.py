"""ILSVRC as Kaggle holds it."""

from pathlib import Path

from ccl.data.images import find_images
from ccl.data.layouts.annotations import read_voc
from ccl.data.layouts.lists import lines, numbers, table
from ccl.data.samples import Box, Listing, Sample
from ccl.errors import UserError

IMAGES = "ILSVRC/Data/CLS-LOC"
XML = "ILSVRC/Annotations/CLS-LOC"

Objects = list[tuple[str | None, Box]]


def recognise(folder: Path) -> bool:
    return (folder / IMAGES).is_dir()


def read(listing: Listing, folder: Path) -> None:
    # Sorted wnids are the order that pretrained heads expect; the devkit numbers its classes differently.
    listing.classes = sorted(
        {line.split()[0] for _, line in lines(listing, folder / "LOC_synset_mapping.txt")}
    )
    for entry in listing.entries(folder / IMAGES):
        if entry.name in ("train", "val"):
            _read_split(listing, folder, entry.name)


def _read_split(listing: Listing, folder: Path, split: str) -> None:
    labels = {wnid: label for label, wnid in enumerate(listing.classes)}
    solutions = _solutions(listing, folder / f"LOC_{split}_solution.csv")
    with_xml = _xml_files(listing, folder / XML / split)
    base = listing.relative(folder / IMAGES)
    for image in find_images(folder / IMAGES / split, listing.entries):
        name, stem = f"{split}/{image}", image.rpartition("/")[2].rpartition(".")[0]
        objects, frame = solutions.pop(stem, []), None
        if stem in with_xml:
            annotation = read_voc(with_xml[stem])
            objects, frame = objects or annotation.objects, annotation.frame
        wnid = image.partition("/")[0] if "/" in image else objects[0][0] if objects else None
        if wnid in labels:
            boxes = tuple(box for own, box in objects if own == wnid or own not in labels)
            listing.add(split, Sample(name, f"{base}/{name}", labels[wnid], boxes, frame))
        else:
            reason = f"unknown label {wnid}" if wnid else f"unknown label: not in LOC_{split}_solution.csv"
            listing.reject(split, f"{base}/{name}", reason)
    for stem in solutions:
        listing.reject(
            split, f"{base}/{split}/{stem}.JPEG", f"missing file, listed in LOC_{split}_solution.csv"
        )


def _xml_files(listing: Listing, folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for entry in listing.entries(folder) if folder.is_dir() else []:
        if entry.is_dir():
            files |= _xml_files(listing, Path(entry))
        elif entry.name.endswith(".xml"):
            files[entry.name.removesuffix(".xml")] = Path(entry)
            if folder.name == "val":
                listing.watched.add(listing.relative(Path(entry)))
    return files


def _solutions(listing: Listing, path: Path) -> dict[str, Objects]:
    solutions: dict[str, Objects] = {}
    for place, row in table(listing, path, [("imageid", "predictionstring")]) if path.exists() else ():
        cells = row["predictionstring"].split()
        if not cells or len(cells) % 5:
            raise UserError(
                f"{place}: expected `wnid x0 y0 x1 y1`, once or more, found {' '.join(cells)[:80]!r}"
            )
        for start in range(0, len(cells), 5):
            x0, y0, x1, y1 = numbers(place, cells[start + 1 : start + 5], 4)
            solutions.setdefault(row["imageid"], []).append((cells[start], (x0, y0, x1, y1)))
    return solutions
