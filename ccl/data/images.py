"""Image files to RGB pixels."""

import hashlib
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ccl.data.geometry import WHOLE
from ccl.data.samples import Sample, visible_entries

MAX_PIXELS = 160_000_000
MAX_BYTES = 2**30
SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif",
    ".heic", ".heif", ".jp2", ".jxl",  # not decoded, but named rather than passed over
)  # fmt: skip
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")  # none of these runs a program
_TOO_LARGE = f"oversized: more than {MAX_PIXELS:,} pixels"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is checked instead


class BadImageError(Exception):
    """An image cannot be used. The message says why; the caller names the file."""


def find_images(folder: Path, entries: Callable = visible_entries) -> Iterator[str]:
    return find_files(folder, SUFFIXES, entries)


def find_files(
    folder: Path, suffixes: tuple[str, ...], entries: Callable, above: tuple[Path, ...] = ()
) -> Iterator[str]:
    """The files at any depth below `folder`, relative to it. Links are followed, but not in a circle."""
    real = folder.resolve()
    if any(outer.is_relative_to(real) for outer in above):
        return
    for entry in entries(folder):
        if entry.is_dir():
            inner = find_files(Path(entry), suffixes, entries, (*above, real))
            yield from (f"{entry.name}/{name}" for name in inner)
        elif entry.name.lower().endswith(suffixes):
            yield entry.name


def read_bytes(path: Path, offset: int = 0, length: int = -1) -> bytes:
    try:
        if length < 0:
            length = path.stat().st_size
        if length > MAX_BYTES:
            raise BadImageError(f"oversized: more than {MAX_BYTES:,} bytes")
        if length == 0:
            raise BadImageError("empty file")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except FileNotFoundError as error:
        raise BadImageError("missing file") from error
    except OSError as error:
        raise BadImageError(f"unreadable: {error.strerror}") from error
    except ValueError as error:
        raise BadImageError("missing file: no file can have this name") from error


def read_sample(root: Path, sample: Sample) -> bytes:
    return read_bytes(root / sample.file, sample.offset, sample.length)


def digest(encoded: bytes) -> str:
    return hashlib.sha1(encoded, usedforsecurity=False).hexdigest()[:16]


@contextmanager
def opened(encoded: bytes) -> Iterator[Image.Image]:
    """The image with its header read. Whatever goes wrong in decoding it becomes a `BadImageError`."""
    try:
        image = Image.open(io.BytesIO(encoded), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadImageError(_TOO_LARGE)
        yield image
    except UnidentifiedImageError as error:
        raise BadImageError("not an image in a supported format, or its header is truncated") from error
    except Image.DecompressionBombError as error:
        raise BadImageError(_TOO_LARGE) from error
    except BadImageError:
        raise
    except Exception as error:  # Pillow's decoders raise nearly every type on damaged files
        raise BadImageError(f"truncated or damaged: {error}") from error


def decode(encoded: bytes) -> Image.Image:
    """The stored pixels, without EXIF rotation: those are what data sets' boxes refer to."""
    with opened(encoded) as image:
        image.load()
        return to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB as a viewer shows it: 16 bits are scaled down, and transparency lies over white."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def upright(image: Image.Image) -> Image.Image:
    """RGB pixels the way up that a viewer shows them. Turns `image` itself."""
    ImageOps.exif_transpose(image, in_place=True)
    return to_rgb(image)


def open_upright(path: Path) -> Image.Image:
    with opened(read_bytes(path)) as image:
        return upright(image)


def view(image: Image.Image, window: np.ndarray, size: int) -> Image.Image:
    """A window of the image, resized to `size` x `size`."""
    x0, y0, x1, y1 = window * np.tile(image.size, 2)
    return image.resize((size, size), Image.Resampling.BILINEAR, box=(x0, y0, x1, y1))


def read_mask(path: Path, size: int, window: np.ndarray = WHOLE) -> np.ndarray:
    """The non-zero pixels in a window of a mask file, at `size` x `size` by OpenCV's nearest neighbour."""
    with opened(read_bytes(path)) as image:
        corners = window * np.tile(image.size, 2)
        grey = np.asarray(image.convert("L").crop((*np.floor(corners[:2]), *np.ceil(corners[2:]))))
    return cv2.resize(grey, (size, size), interpolation=cv2.INTER_NEAREST) > 0
