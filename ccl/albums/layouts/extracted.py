"""What `ccl albums features` writes: a .npy file for each album, and albums.json with all else."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from ccl.albums.layouts.attach import Score
from ccl.albums.layouts.published import Filled, read_json
from ccl.albums.records import Album, Collection, Order, map_features
from ccl.errors import UserError
from ccl.files import atomic, make_folder, stays_inside, write_json

MANIFEST = "albums.json"
MARK = ".extracted"  # there from the start, so that a folder that was cut short is known as one


class _Entry(BaseModel):
    name: str
    events: Filled[str]
    split: Literal["train", "val", "test"] | None
    order: Order
    photos: list[str]
    scores: list[Score] | None


class _Manifest(BaseModel):
    format_version: Literal[1] = 1
    backbone: str | None
    albums: list[_Entry]


def recognise(folder: Path) -> bool:
    return (folder / MARK).exists() or ((folder / MANIFEST).exists() and (folder / "features").is_dir())


def claim(out: Path) -> None:
    """Only an earlier extraction is written over."""
    if out.is_dir() and not recognise(out) and any(out.iterdir()):
        raise UserError(f"--out: {out} holds other files than extracted features: choose a new folder")
    (make_folder(out) / MARK).touch()


def write(collection: Collection, out: Path) -> None:
    """The manifest comes last, and an earlier one goes first: a folder that has one is whole."""
    (out / MANIFEST).unlink(missing_ok=True)
    entries = []
    for album in collection.albums:
        file = _file(out, album.name)
        make_folder(file.parent)
        with atomic(file, sync=False) as partial, partial.open("wb") as stream:
            np.save(stream, album.features)
        entry = {key: getattr(album, key) for key in ("name", "events", "split", "order", "photos")}
        entries.append(_Entry(**entry, scores=album.score_array().tolist() if album.scores else None))
    write_json(out / MANIFEST, _Manifest(backbone=collection.backbone, albums=entries).model_dump())


def read(root: Path) -> Collection:
    if not (root / MANIFEST).exists():
        raise UserError(f"--data: the extraction into {root} did not finish: run `ccl albums features` again")
    manifest = read_json(root / MANIFEST, _Manifest, "as `ccl albums features` of this version writes it")
    albums = []
    for entry in manifest.albums:
        if not stays_inside(entry.name):
            raise UserError(f"{root / MANIFEST}: the album {entry.name!r} leads out of the folder")
        file = _file(root, entry.name)
        if {len(entry.photos), len(entry.scores or entry.photos)} != {len(map_features(file))}:
            raise UserError(f"{file} does not fit {MANIFEST}: run `ccl albums features` again")
        scores = dict(zip(entry.photos, entry.scores or (), strict=False))
        albums.append(Album(entry.name, entry.events, file, entry.photos, entry.order, scores, entry.split))
    return Collection(root, "features", albums, manifest.backbone)


def _file(root: Path, name: str) -> Path:
    return root / "features" / f"{name}.npy"
