"""A folder of albums, loaded: features in memory, and each album in its role."""

import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from ccl.albums.config import FeatureConfig
from ccl.albums.layouts import read_albums
from ccl.albums.records import Album, Collection, map_features
from ccl.data.images import digest
from ccl.data.sampler import mix
from ccl.errors import UserError
from ccl.world import World

TEST_SHARE = 0.2  # held out where the data lists no splits
MOST_FEATURES = 65_536  # of one photo
LARGEST_FEATURE = 1e6


class Splits(NamedTuple):
    train: list[Album]
    val: list[Album]
    test: list[Album]


def load_albums(root: Path, config: FeatureConfig, world: World) -> Collection:
    return with_features(read_albums(root), config, world)


def with_features(collection: Collection, config: FeatureConfig, world: World) -> Collection:
    """Read the stored features, or extract the photos'. The ranks share that work, and each gets all of it."""
    albums, backbone = collection.albums, collection.backbone
    if odd := [album for album in albums if album.stored != albums[0].stored]:
        raise UserError(f"{albums[0].source} and {odd[0].source}: photos and stored features cannot be mixed")
    if albums[0].stored:
        _check_sizes(albums)
        return replace(collection, albums=[replace(a, features=_read_features(a.source)) for a in albums])
    from ccl.albums.extraction import Extractor  # stored features need no backbone and no loader

    extractor = Extractor(config, world.device)
    shares, backbone = world.gather(extractor.extract(albums[world.rank :: world.size])), extractor.backbone
    albums = [shares[i % world.size][i // world.size] for i in range(len(albums))]
    return replace(collection, albums=albums, backbone=backbone)


def assign_roles(albums: Sequence[Album], holdout: float) -> Splits:
    """Albums that no list names fill the first gap: training, then the test, then validation.

    A `val` with no `test` beside it is the test split. What is still missing is held out of training.
    """
    train, val, test, rest = (
        [album for album in albums if album.split == split] for split in ("train", "val", "test", None)
    )
    if not test:
        val, test = [], val
    if not train:
        train = rest
    elif not test:
        test = rest
    elif not val:
        val = rest
    if not test:
        train, test = _hold_out(train, TEST_SHARE)
    if not val and holdout:
        train, val = _hold_out(train, holdout)
    return Splits(train, val, test)


def fingerprint(albums: Sequence[Album]) -> str:
    """Equal for the same albums, labels, scores and shapes, wherever the folder lies."""
    facts = [(album.name, album.events, album.photos, album.score_array().tolist()) for album in albums]
    stored = [
        zlib.crc32(album.features.data) for album in albums if album.stored
    ]  # extraction may round anew
    return digest(json.dumps([facts, stored]).encode())


def name_key(album: Album) -> np.ndarray:
    """Random bits that rest on the album's name alone, so that every seed and every evaluation agrees."""
    return mix(np.array([zlib.crc32(os.fsencode(album.name))]))


def _hold_out(albums: list[Album], share: float) -> tuple[list[Album], list[Album]]:
    """`share` of each event: one album at least, and never its last."""
    by_event: dict[str, list[str]] = {}
    for album in sorted(albums, key=lambda album: name_key(album)[0]):
        by_event.setdefault(album.events[0], []).append(album.name)
    held = {
        name
        for names in by_event.values()
        for name in names[: min(max(1, round(share * len(names))), len(names) - 1)]
    }
    return [a for a in albums if a.name not in held], [a for a in albums if a.name in held]


def _check_sizes(albums: Sequence[Album]) -> None:
    first = albums[0].source
    width = map_features(first).shape[1]
    if width > MOST_FEATURES:
        raise UserError(f"{first} has {width:,} features for each photo; the limit is {MOST_FEATURES:,}")
    for album in albums:
        if (found := map_features(album.source).shape[1]) != width:
            raise UserError(f"{album.source} has {found} features for each photo, but {first} has {width}")
    needed, memory = 4 * width * sum(len(album.photos) for album in albums), psutil.virtual_memory().total
    if needed > memory / 2:
        raise UserError(
            f"--data: the features take {needed / 2**30:.1f} GiB, and the limit is half of this machine's memory"
        )


def _read_features(file: Path) -> np.ndarray:
    stored = map_features(file)
    if not (usable := (np.abs(stored, dtype=np.float64) <= LARGEST_FEATURE).all(1)).all():
        raise UserError(f"{file}: row {usable.argmin()} holds NaN, or a value beyond ±{LARGEST_FEATURE:,.0f}")
    return np.array(stored, np.float32, order="C")
