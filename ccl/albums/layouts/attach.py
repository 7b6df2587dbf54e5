"""Split lists and scores.csv, which may lie beside any layout."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field

from ccl.albums.layouts.folders import LISTS
from ccl.albums.records import Collection, Names
from ccl.data.layouts.lists import lines, numbers, one_each, table
from ccl.data.samples import SPLIT_NAMES, Listing, visible_entries
from ccl.errors import UserError

LARGEST_SCORE = 1e6
Score = Annotated[float, Field(ge=-LARGEST_SCORE, le=LARGEST_SCORE)]

SCORES = "scores.csv"
_PHOTO, _SCORE = "photo|file|filename|path|image", "score|importance|rating"
HEADERS = (("event", "album", _PHOTO, _SCORE), ("album", _PHOTO, _SCORE), (_PHOTO, _SCORE))


def attach_splits(collection: Collection) -> None:
    """From train.txt, val.txt and test.txt, in the folder or its `meta/`."""
    albums = {album.name: album for album in collection.albums}
    names = Names(albums)
    for path in _files(collection.root):
        split = SPLIT_NAMES.get(path.stem.lower())
        if split is None or path.suffix.lower() != ".txt":
            continue
        listed = list(lines(Listing(collection.root), path))
        if not listed:
            raise UserError(f"{path} lists no album: fill it, or remove it")
        for place, line in listed:
            album = albums[names.find(place, line, "album")]
            if album.split not in (None, split):
                raise UserError(f"{place}: {line} is in the {album.split} split too: keep it in one")
            album.split = split


def attach_scores(collection: Collection) -> None:
    """The table replaces any scores that the layout gave to an album that it names."""
    path = next((path for path in _files(collection.root) if path.name.lower() == SCORES), None)
    if path is None:
        return
    files = {f"{album.name}/{photo}": (album, photo) for album in collection.albums for photo in album.photos}
    scores = one_each(_score_rows(collection.root, path, Names(files)))
    if not scores:
        raise UserError(f"{path} holds no scores: fill it, or remove it")
    for file in scores:
        files[file][0].scores = {}
    for file, score in scores.items():
        album, photo = files[file]
        album.scores[photo] = score
    for album in collection.albums:
        if 0 < len(album.scores) < len(album.photos):
            lacking = next(photo for photo in album.photos if photo not in album.scores)
            raise UserError(
                f"{path} scores {len(album.scores)} of the {len(album.photos)} photos of {album.name}, "
                f"and not {lacking!r}: score all of an album's photos, or none"
            )


def _score_rows(root: Path, path: Path, photos: Names) -> Iterator[tuple[str, str, float]]:
    for place, row in table(Listing(root), path, HEADERS):
        photo = row["photo"].replace("\\", "/")
        if "/" not in photo:
            photo = "/".join(filter(None, (row.get("event"), row.get("album"), photo)))
        file = photos.find(place, photo, "photo")
        if row["score"]:  # a blank cell is no score
            (score,) = numbers(place, [row["score"]], 1)
            if abs(score) > LARGEST_SCORE:
                raise UserError(f"{place}: a score must lie within ±{LARGEST_SCORE:,.0f}, not {score:g}")
            yield place, file, score


def _files(root: Path) -> list[Path]:
    entries = visible_entries(root)
    inner = [
        e
        for entry in entries
        if entry.name.lower() == LISTS and entry.is_dir()
        for e in visible_entries(Path(entry))
    ]
    return [Path(entry) for entry in entries + inner if entry.is_file()]
