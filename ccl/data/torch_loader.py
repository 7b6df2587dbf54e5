"""Decoding and augmentation on the CPU, with Pillow under PyTorch's DataLoader."""

import functools
from collections.abc import Callable, Generator, Iterable

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

from ccl.data import augment
from ccl.data.images import decode, view
from ccl.data.index import Split
from ccl.data.reading import Read, read_plans
from ccl.data.sampler import Plan
from ccl.data.samples import Sample

_ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "color": ImageEnhance.Color,
    "contrast": ImageEnhance.Contrast,
    "sharpness": ImageEnhance.Sharpness,
}
_TABLES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "identity": lambda image: image,
    "posterize": lambda image: ImageOps.posterize(image, augment.POSTERIZE_BITS),
    "solarize": lambda image: ImageOps.solarize(image, augment.SOLARIZE_FROM),
    "auto_contrast": ImageOps.autocontrast,
    "equalize": ImageOps.equalize,
}


def load(
    split: Split, plans: Iterable[Plan], size: int, device: torch.device, workers: int
) -> Generator[tuple[torch.Tensor, Read], None, None]:
    """uint8 [B, S, S, 3] on the device, for each plan."""
    for read in read_plans(
        split, plans, functools.partial(_pixels, size), workers, pin=device.type == "cuda"
    ):
        yield read.data.view(-1, size, size, 3).to(device, non_blocking=True), read


def _pixels(size: int, encoded: bytes, _: Sample, plan: Plan, row: int) -> np.ndarray:
    image = view(decode(encoded), plan.windows[row], size)
    if plan.flips[row]:
        image = ImageOps.mirror(image)
    for operation, sign in zip(plan.operations[row], plan.signs[row], strict=True):
        image = _apply(image, operation, sign)
    return np.asarray(image)


def _apply(image: Image.Image, operation: int, sign: int) -> Image.Image:
    name = augment.OPERATIONS[operation]
    if name in augment.GEOMETRIC:
        matrix = augment.affine(operation, sign, image.width).ravel().tolist()
        return image.transform(image.size, Image.Transform.AFFINE, matrix)
    if name in augment.BLENDS:
        return _ENHANCERS[name](image).enhance(1 + sign * augment.BLEND_CHANGE)
    return _TABLES[name](image)
