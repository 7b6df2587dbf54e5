"""Photos to features: through the image loaders and a frozen backbone, once, into the cache."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags
from torch import Tensor

from ccl.albums.config import FeatureConfig
from ccl.albums.records import Album
from ccl.config import LoaderConfig
from ccl.console import progress
from ccl.data.images import BadImageError, digest, opened, read_bytes
from ccl.data.index import Split, cache_folder, pack
from ccl.data.loader import load_batches
from ccl.data.sampler import Plan, fixed_plan
from ccl.data.samples import Listing, Sample, file_state
from ccl.errors import UserError
from ccl.files import make_folder
from ccl.models.lookup import load_model
from ccl.models.saved import FILE_NAME, TrainedModel
from ccl.tensor_files import load_tensors, save_tensors

FORMAT = "ccl album features"
CROP = 224 / 256  # of the shorter side

# For each EXIF orientation but the first: whether to transpose the pixels, and then which axes to flip.
TURNS = {
    2: (False, [2]),
    3: (False, [1, 2]),
    4: (False, [1]),
    5: (True, []),
    6: (True, [2]),
    7: (True, [1, 2]),
    8: (True, [1]),
}


class Exif(NamedTuple):
    time: tuple[int, ...] | None = None
    orientation: int | None = None


def absolute_backbone(name: str) -> str:
    """A timm name as it is, and a model of ccl by the whole path of its file."""
    path = Path(name).expanduser()
    return str((path / FILE_NAME if path.is_dir() else path).resolve()) if path.exists() else name


class Extractor:
    """The backbone is loaded only if some album is not in the cache."""

    def __init__(self, config: FeatureConfig, device: torch.device) -> None:
        self.config, self.device, self.backbone = config, device, absolute_backbone(config.backbone)

    def extract(self, albums: Sequence[Album]) -> list[Album]:
        """Each album with its features, and with its photos in time order."""
        files = [self._cache_file(album) for album in albums]
        found = [self._cached(album, file) for album, file in zip(albums, files, strict=True)]
        missing = [i for i, album in enumerate(found) if album is None]
        if missing:
            make_folder(files[0].parent, "CCL_CACHE")
            for i, album in zip(missing, self._compute([albums[i] for i in missing]), strict=True):
                header = {"photos": album.photos, "order": album.order}
                save_tensors(files[i], FORMAT, {"features": torch.from_numpy(album.features)}, header)
                found[i] = album
        return list(filter(None, found))

    @functools.cached_property
    def model(self) -> TrainedModel:
        try:
            return load_model(self.backbone, {"train.precision": "fp32"}).ready(self.device)
        except UserError as error:
            raise UserError(str(error).replace("--model:", "--features.backbone:")) from error

    def _cache_file(self, album: Album) -> Path:
        folder = album.source.resolve()
        weights = file_state(Path("/"), self.backbone) if Path(self.backbone).is_absolute() else None
        photos = [(photo, file_state(folder, photo)) for photo in album.photos]
        key = json.dumps([self.backbone, weights, str(folder), album.order, photos])
        return cache_folder() / "albums" / f"{digest(key.encode())}.safetensors"

    def _cached(self, album: Album, file: Path) -> Album | None:
        with suppress(UserError):  # absent or damaged
            tensors, header = load_tensors(file, FORMAT)
            return replace(
                album, photos=header["photos"], order=header["order"], features=tensors["features"].numpy()
            )
        return None

    def _compute(self, albums: list[Album]) -> Iterator[Album]:
        model = self.model
        split = _checked(albums)
        exifs = [_exif(split.root / split[i].file) for i in range(len(split))]
        loader = LoaderConfig(backend=self.config.loader, workers=self.config.workers)
        plans = _centre_crops(split, self.config.batch_size)
        batches = load_batches(split, plans, model.config.model.image_size, loader, self.device)
        rows: list[np.ndarray] = []
        start = 0
        with closing(batches), progress("Extracting features", len(split)) as advance:
            for album in albums:
                count = len(album.photos)
                while len(rows) < count:
                    batch = next(batches)
                    images = [
                        _upright(image, exifs[i])
                        for image, i in zip(batch.images, batch.indices, strict=True)
                    ]
                    with torch.inference_mode():
                        pixels = torch.stack(images).contiguous(memory_format=torch.channels_last)
                        rows.extend(model.network(pixels).original.cpu().numpy())
                    advance(len(images))
                yield _in_time_order(
                    replace(album, features=np.stack(rows[:count])), exifs[start : start + count]
                )
                rows, start = rows[count:], start + count


def unreadable_photos(album: Album) -> dict[str, str]:
    """The reason for each photo that cannot be used."""
    listing, _ = _verified([album])
    reasons = {problem.file: problem.reason for problem in listing.problems if problem.spoils}
    files = {photo: str(album.source.resolve() / photo) for photo in album.photos}
    return {photo: reasons[file] for photo, file in files.items() if file in reasons}


def _verified(albums: list[Album]) -> tuple[Listing, Split]:
    listing = Listing(Path("/"))
    files = (album.source.resolve() / photo for album in albums for photo in album.photos)
    listing.splits["album"] = [Sample(str(number), str(file), 0) for number, file in enumerate(files)]
    with progress("Checking photos", len(listing.splits["album"])) as advance:
        return listing, Split("album", listing.root, *pack(listing, "album", {}, advance))


def _checked(albums: list[Album]) -> Split:
    listing, split = _verified(albums)
    if bad := [problem for problem in listing.problems if problem.spoils]:
        more = f" (and {len(bad) - 1} more, such as {bad[1].file})" if len(bad) > 1 else ""
        raise UserError(f"{bad[0].file}: {bad[0].reason}{more}: mend the photo, or remove it")
    return split


def _centre_crops(split: Split, batch: int) -> list[Plan]:
    """As if the shorter side were resized to 256 and the centre 224 x 224 taken."""
    sizes = np.stack([split.columns["width"], split.columns["height"]], 1)
    halves = CROP / 2 * sizes.min(1, keepdims=True) / sizes
    windows = np.hstack([0.5 - halves, 0.5 + halves])
    parts = np.split(np.arange(len(split)), range(batch, len(split), batch))
    return [fixed_plan(indices)._replace(windows=windows[indices]) for indices in parts]


def _exif(path: Path) -> Exif:
    with suppress(BadImageError), opened(read_bytes(path)) as image:  # damaged EXIF counts as none
        tags = image.getexif()
        details = tags.get_ifd(ExifTags.IFD.Exif)
        time = tuple(map(int, re.findall(r"[0-9]+", str(details.get(ExifTags.Base.DateTimeOriginal)))))
        known = len(time) >= 6 and time[0] > 0  # a camera with no clock writes zeros
        return Exif(time[:6] if known else None, tags.get(ExifTags.Base.Orientation))
    return Exif()


def _upright(image: Tensor, exif: Exif) -> Tensor:
    """The loaders give the stored pixels. A centred square can be turned after it is cut."""
    transposed, axes = TURNS.get(exif.orientation or 1, (False, []))
    return (image.mT if transposed else image).flip(axes)


def _in_time_order(album: Album, exifs: list[Exif]) -> Album:
    if album.order == "listed" or not all(exif.time for exif in exifs):
        return album
    order = sorted(range(len(exifs)), key=lambda i: exifs[i].time or ())
    photos = [album.photos[i] for i in order]
    return replace(album, photos=photos, order="capture time", features=album.features[order])
