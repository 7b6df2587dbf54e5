"""ILSVRC as Kaggle holds it."""

import os
import re
from pathlib import Path

from ccl.data.images import find_files, find_images
from ccl.data.layouts.annotations import Objects, own_boxes, read_voc
from ccl.data.layouts.lists import box, lines, table
from ccl.data.samples import Listing, Sample, folded
from ccl.errors import UserError

IMAGES = "ILSVRC/Data/CLS-LOC"
XML = "ILSVRC/Annotations/CLS-LOC"


def recognise(folder: Path) -> bool:
    return (_top(folder) / IMAGES).is_dir()


def _top(folder: Path) -> Path:
    """The folder with the lists, which lie beside `ILSVRC/`."""
    return folder.parent if folder.name == "ILSVRC" and not (folder / IMAGES).is_dir() else folder


def read(listing: Listing, folder: Path) -> None:
    folder, listing.published = _top(folder), True
    listing.watch(listing.relative(folder))
    # Sorted wnids are the order that pretrained heads expect; the devkit numbers its classes differently.
    listing.classes = sorted(set(_wnids(listing, folder / "LOC_synset_mapping.txt")))
    for entry in listing.entries(folder / IMAGES):
        if entry.name in ("train", "val"):
            _read_split(listing, folder, entry.name)


def _wnids(listing: Listing, path: Path) -> list[str]:
    words = {place: re.split(r"[\s,;]", line)[0] for place, line in lines(listing, path)}
    odd = [place for place, word in words.items() if not re.fullmatch(r"n\d+", word)]
    if 0 < len(odd) < len(words):  # a title among the wnids would shift the labels
        raise UserError(f"{odd[0]}: expected a wnid such as n01440764, found {words[odd[0]][:80]!r}")
    return list(words.values())


def _read_split(listing: Listing, folder: Path, split: str) -> None:
    labels = {wnid: label for label, wnid in enumerate(listing.classes)}
    solution_file = f"LOC_{split}_solution.csv"
    solutions = _solutions(listing, folder / solution_file)
    xml = _xml_files(listing, folder / XML / split)
    listing.sidecars[split] = list(xml.values())
    base, boxed = listing.relative(folder / IMAGES), split == "val" and bool(solutions or xml)
    for image in find_images(folder / IMAGES / split, listing.entries):
        name, stem = f"{split}/{image}", image.rpartition("/")[2].rpartition(".")[0]
        file, objects, frame = f"{base}/{name}", solutions.pop(stem, []), None
        if stem in xml:
            annotation = read_voc(Path(os.path.normpath(listing.root / xml[stem])))
            objects, frame = objects or annotation.objects, annotation.frame
            if annotation.fault:
                listing.reject_truth(split, xml[stem], annotation.fault)
        wnid = image.partition("/")[0] if "/" in image else objects[0][0] if objects else None
        if wnid not in labels:
            listing.reject(
                split, file, f"unknown label {wnid}" if wnid else f"unknown label: not in {solution_file}"
            )
            continue
        boxes = own_boxes(objects, folded(wnid), labels)
        if boxed and not boxes:
            listing.reject_truth(split, file, f"no box of {wnid} in {solution_file} or the XML files")
        listing.add(split, Sample(name, file, labels[wnid], boxes, frame))
    for stem, objects in solutions.items():
        inner = f"{objects[0][0]}/" if split == "train" else ""
        listing.reject(
            split, f"{base}/{split}/{inner}{stem}.JPEG", f"missing file, listed in {solution_file}"
        )


def _xml_files(listing: Listing, folder: Path) -> dict[str, str]:
    """Each image's XML file, by its stem."""
    base = listing.relative(folder)
    listing.watch(base)
    names = find_files(folder, (".xml",), listing.entries) if folder.is_dir() else ()
    return {name.rpartition("/")[2][:-4]: f"{base}/{name}" for name in names}


def _solutions(listing: Listing, path: Path) -> dict[str, Objects]:
    solutions: dict[str, Objects] = {}
    for place, row in table(listing, path, [("imageid", "predictionstring")]) if path.exists() else ():
        cells = row["predictionstring"].split()
        if not cells or len(cells) % 5:
            raise UserError(
                f"{place}: expected `wnid x0 y0 x1 y1`, once or more, found {' '.join(cells)[:80]!r}"
            )
        for start in range(0, len(cells), 5):
            found = cells[start], box(place, cells[start + 1 : start + 5])
            solutions.setdefault(row["imageid"], []).append(found)
    return solutions
