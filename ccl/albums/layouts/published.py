"""The JSON files of CUFED and PEC."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from ccl.albums.layouts.attach import Score
from ccl.albums.layouts.folders import LISTS
from ccl.albums.records import Album, Names, photo_album
from ccl.console import say
from ccl.data.layouts.lists import one_each
from ccl.data.samples import subfolders
from ccl.errors import UserError
from ccl.files import read_text

T = TypeVar("T")
Filled = Annotated[list[T], Field(min_length=1)]

CUFED_EVENTS, CUFED_SCORES = "event_type.json", "image_importance.json"
PEC_TIMES = ("train_test.json", "train.json", "test.json")


def read_json(path: Path, shape: Any, example: str) -> Any:
    text = read_text(path)
    try:
        return TypeAdapter(shape).validate_python(json.loads(text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{key!r}]" for key in first["loc"])
        raise UserError(f"{path}{where}: {first['msg']}; the file should read {example}") from None


def read_cufed(root: Path) -> list[Album]:
    """The albums in `images/`, which may be only some of those that the two files list."""
    events = read_json(root / CUFED_EVENTS, dict[str, Filled[str]], '{"<album>": ["<event>", ...]}')
    rows = {}
    if (root / CUFED_SCORES).exists():
        example = '{"<album>": [["<url>", "<album>/<photo>", <score>], ...]}'
        rows = read_json(root / CUFED_SCORES, dict[str, list[tuple[Any, str, Score]]], example)
    rows = {name.lower(): listed for name, listed in rows.items()}
    names, albums, unscored = Names(events), [], 0
    for folder in subfolders(root / "images"):
        name = names.find(str(root / CUFED_EVENTS), folder.name, "album")
        albums.append(album := photo_album(folder.name, events[name], folder))
        if listed := rows.get(name.lower()):
            place, photos = str(root / CUFED_SCORES), Names(album.photos)
            album.scores = one_each(
                (place, photos.find(place, key, f"photo in {folder}"), score) for _, key, score in listed
            )
            unscored += len(album.photos) - len(album.scores)
            album.photos, album.order = list(album.scores), "listed"
    if len(events) > len(albums):
        say(f"{len(events) - len(albums):,} album(s) of {CUFED_EVENTS} are not in {root / 'images'}.")
    if unscored:
        say(f"Left out {unscored:,} photo(s) that {CUFED_SCORES} does not list.")
    return albums


def read_pec(root: Path, albums: list[Album]) -> list[Album]:
    """Put the albums in the order of their timestamps, or else of their `ordering.json`."""
    times: dict[str, tuple[Path, list[Any]]] = {}
    for path in (root / LISTS / name for name in PEC_TIMES if (root / LISTS / name).exists()):
        shape = dict[str, dict[str, list[tuple[int | str, float]] | list[tuple[int | str, str]]]]
        for event, listed in read_json(
            path, shape, '{"<event>": {"<album>": [[<photo>, <time>], ...]}}'
        ).items():
            times |= {
                f"{event}/{name}": (path, sorted(rows, key=lambda row: row[1]))
                for name, rows in listed.items()
            }
    for album in (album for album in albums if not album.stored):
        path, rows = times.get(album.name, (album.source / "ordering.json", []))
        if album.name not in times and path.exists():
            rows = read_json(path, list[Filled[Any]], "[[<photo>, ...], ...]")
        if rows:
            photos = Names(album.photos)
            listed = [photos.find(str(path), str(row[0]), f"photo in {album.source}") for row in rows]
            album.photos, album.order = list(dict.fromkeys(listed + album.photos)), "listed"
    return albums
