"""`<event>/<album>`, each album a folder of photos or a .npy file, with or without split folders above."""

from pathlib import Path

from ccl.albums.records import Album, photo_album, stored_album
from ccl.data.images import SUFFIXES
from ccl.data.samples import SPLIT_NAMES, subfolders, visible_entries
from ccl.errors import UserError

LISTS = "meta"  # the folder of split lists, which is no event


def read(folder: Path) -> list[Album]:
    inner = [path for path in subfolders(folder) if path.name.lower() != LISTS]
    splits = [path for path in inner if path.name.lower() in SPLIT_NAMES]
    if len(splits) == len(inner):
        return [album for split in splits for event in subfolders(split) for album in _albums(event, split)]
    if len(splits) > 1:
        other = next(path for path in inner if path not in splits)
        raise UserError(f"--data: {other} lies beside split folders: move it into one of them, or away")
    return [album for event in inner for album in _albums(event)]


def _albums(event: Path, split: Path | None = None) -> list[Album]:
    prefix = f"{split.name}/{event.name}" if split else event.name
    albums: dict[str, Album] = {}
    for path in map(Path, visible_entries(event)):
        if path.is_dir():
            album = photo_album(f"{prefix}/{path.name}", [event.name], path)
        elif path.suffix.lower() == ".npy":
            album = stored_album(f"{prefix}/{path.stem}", [event.name], path)
        elif path.name.lower().endswith(SUFFIXES):
            raise UserError(f"{path} is in no album: arrange the photos as <event>/<album>/<photo>")
        else:
            continue
        if albums.setdefault(album.name, album) is not album:
            raise UserError(f"{path} and {albums[album.name].source} are the same album: remove one")
        album.split = SPLIT_NAMES[split.name.lower()] if split else None
    if not albums:
        raise UserError(f"{event} is an event with no albums: add some to it, or remove it")
    return list(albums.values())
