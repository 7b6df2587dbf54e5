"""Recognising a folder of albums, and listing them with their events, scores and splits."""

from pathlib import Path

from ccl.albums.layouts import attach, extracted, folders, published
from ccl.albums.records import Collection
from ccl.data.samples import subfolders
from ccl.errors import UserError


def read_albums(root: Path) -> Collection:
    """No photo is opened, and no feature is read."""
    if not root.is_dir():
        raise UserError(f"--data: {root} is not a folder")
    collection = _read(root)
    if not collection.albums:
        raise UserError(
            f"--data: {root} holds no albums: it needs <event>/<album>/<photo> (see docs/albums.md)"
        )
    attach.attach_splits(collection)
    attach.attach_scores(collection)
    return collection


def _read(root: Path) -> Collection:
    if extracted.recognise(root):
        return extracted.read(root)
    if (root / published.CUFED_EVENTS).is_file():
        return Collection(root, "cufed", published.read_cufed(root))
    inner = {path.name.lower(): path for path in subfolders(root)}
    if "features" in inner:
        return Collection(root, "features", folders.read(inner["features"]))
    if "images" in inner:
        return Collection(root, "pec", published.read_pec(root, folders.read(inner["images"])))
    return Collection(root, "folders", folders.read(root))
