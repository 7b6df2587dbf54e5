"""Decoding and augmentation with DALI: on the GPU where there is one, and the same graph on the CPU."""

import collections
import io
import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, pipeline_def, types
from nvidia.dali.auto_aug import augmentations
from nvidia.dali.plugin.pytorch import feed_ndarray

from ccl.data import augment
from ccl.data.images import decode, digest
from ccl.data.index import Split
from ccl.data.reading import Read, read_plans
from ccl.data.sampler import Plan
from ccl.data.samples import Sample
from ccl.world import cores_per_rank

MOST_READERS = 4  # they only read and hash files


def load(
    split: Split, plans: Iterable[Plan], size: int, device: torch.device, workers: int
) -> Generator[tuple[torch.Tensor, Read], None, None]:
    """uint8 [B, S, S, 3] on the device, for each plan. No plan may be larger than the first."""
    in_flight: collections.deque[Read] = collections.deque()  # DALI reads ahead of what it returns

    def source(reads: Iterable[Read]) -> Iterator[list[Any]]:
        for read in reads:
            in_flight.append(read)
            yield inputs(read, size)

    with closing(read_plans(split, plans, _decodable, min(workers, MOST_READERS))) as reads:
        if (first := next(reads, None)) is None:
            return
        batch, operations = first.plan.operations.shape
        feed = source(itertools.chain([first], reads))
        pipeline = define(feed, batch, operations, size, device.type == "cuda", device.index)
        pipeline.build()
        while True:
            try:
                images = pipeline.run()[0].as_tensor()
            except StopIteration:
                return
            pixels = torch.empty(images.shape(), dtype=torch.uint8, device=device)
            feed_ndarray(images, pixels, torch.cuda.current_stream(device) if device.type == "cuda" else None)
            yield pixels, in_flight.popleft()


def inputs(read: Read, size: int) -> list[Any]:
    """What the graph's external source gives for one batch."""
    plan = read.plan
    corners = plan.windows[:, [1, 0, 3, 2]].astype(np.float32)  # DALI puts y first
    per_sample: list[Any] = [corners[:, :2], corners[:, 2:], plan.flips.astype(np.int32)]
    for operations, signs in zip(plan.operations.T, plan.signs.T, strict=True):
        matrices = [
            augment.affine(operation, sign, size) for operation, sign in zip(operations, signs, strict=True)
        ]
        per_sample += [
            operations,
            np.array(matrices, np.float32),
            np.float32(1 + signs * augment.BLEND_CHANGE),
        ]
    files = np.split(read.data.numpy(), np.cumsum(read.lengths[:-1], dtype=np.int64))
    return [files, *map(np.ascontiguousarray, per_sample)]


def define(
    source: Iterable[list[Any]], batch: int, operations: int, size: int, on_gpu: bool, device_id: int | None
) -> Pipeline:
    settings = {"batch_size": batch, "num_threads": cores_per_rank(), "device_id": device_id}
    return _graph(source, operations, size, on_gpu, **settings)


@pipeline_def(enable_conditionals=True)
def _graph(source: Iterable[list[Any]], operations: int, size: int, on_gpu: bool) -> Any:
    files, start, end, flip, *choices = fn.external_source(source, num_outputs=4 + 3 * operations, batch=True)
    images: Any = fn.decoders.image(files, device="mixed" if on_gpu else "cpu", adjust_orientation=False)
    images = fn.resize(images, size=[size, size], roi_start=start, roi_end=end, roi_relative=True)
    images = fn.flip(images, horizontal=flip)
    for slot in range(operations):
        images = _apply(images, *choices[3 * slot : 3 * slot + 3])
    return images


def _apply(images: Any, operation: Any, matrix: Any, factor: Any) -> Any:
    """DALI turns each `if` into a branch that only the samples with that operation take."""
    code = augment.OPERATIONS.index
    if operation == code("identity"):
        result = images
    elif operation <= code(augment.GEOMETRIC[-1]):
        result = fn.warp_affine(
            images, matrix=matrix, fill_value=0, interp_type=types.DALIInterpType.INTERP_NN
        )
    elif operation == code("brightness"):
        result = augmentations.brightness.op(images, factor)
    elif operation == code("color"):
        result = augmentations.color.op(images, factor)
    elif operation == code("contrast"):
        result = augmentations.contrast.op(images, factor)
    elif operation == code("sharpness"):
        smooth = fn.filter(images, _constant(augmentations.sharpness_kernel(-1.0), images))
        result = fn.cast_like(smooth * (1 - factor) + images * factor, images)
    elif operation == code("posterize"):
        result = images & types.Constant(
            256 - 2 ** (8 - augment.POSTERIZE_BITS), dtype=types.DALIDataType.UINT8
        )
    elif operation == code("solarize"):
        result = augmentations.solarize.op(images, augment.SOLARIZE_FROM)
    elif operation == code("auto_contrast"):
        result = augmentations.auto_contrast.op(images, None)
    else:
        result = fn.equalize(images)
    return result


def _constant(values: np.ndarray, beside: Any) -> Any:
    return types.Constant(values, device=beside.device)


def _decodable(encoded: bytes, sample: Sample, plan: Plan, row: int) -> np.ndarray:
    """One bad file would end the pipeline, so DALI gets only JPEGs that are as the index verified them.

    Pillow decodes the rest, which also gives CMYK, 16-bit and transparent images the same pixels in both loaders.
    """
    if sample.jpeg_digest != digest(encoded):
        bitmap = io.BytesIO()
        decode(encoded).save(bitmap, "BMP")
        encoded = bitmap.getvalue()
    return np.frombuffer(encoded, np.uint8)
