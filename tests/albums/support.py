"""Small albums, and tiny runs on them."""

import json

import numpy as np
from PIL import ExifTags, Image

from ccl.albums.config import AlbumConfig
from ccl.albums.records import Album
from ccl.recipes import load_recipe

TINY = {
    "model.query_size": 8,
    "model.state_size": 6,
    "model.hidden_size": 12,
    "train.subsets": 1,
    "train.subset_size": 14,
    "train.batch_size": 32,
    "train.lr": 0.01,
    "train.epochs": 2,
    "train.log_every": 1,
}


def settings(changes=None, recipe="cufed/rnn-distas"):
    return load_recipe(recipe, TINY | (changes or {}), kind=AlbumConfig)


def flags(data, out, changes=None, recipe="cufed/rnn-distas"):
    """Four steps an epoch on the `generated` fixture."""
    pairs = {"recipe": recipe, "data": data, "out": out} | TINY | (changes or {})
    return [text for key, value in pairs.items() for text in (f"--{key}", str(value))]


def album(name, events, features, scores=None):
    photos = list(map(str, range(len(features))))
    scores = {} if scores is None else dict(zip(photos, map(float, scores), strict=True))
    return Album(name, events, None, photos, "listed", scores, features=np.asarray(features, np.float32))


def write(path, content):
    """An array as .npy, text as it is, and anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        np.save(path, content)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def photo(path, seed=0, taken=None):
    """Smooth blobs of colour."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if taken:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(pixels).resize((64, 48), Image.Resampling.BICUBIC).save(path, exif=exif)
    return path


def photo_albums(root, events=("party", "trip"), albums=3, photos=3):
    for seed, (event, number, index) in enumerate(np.ndindex(len(events), albums, photos)):
        photo(root / events[event] / f"a{number}" / f"{index}.jpg", seed)
    return root
