"""Opening every listed image once, so that no bad file is first met in the middle of a run."""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from ccl.data.images import BadImageError, digest, opened, read_bytes, read_sample, to_rgb
from ccl.data.samples import Box, Listing, Sample
from ccl.files import stays_inside

CHUNK = 64
OVERHANG = 0.1  # share of the frame by which a box may stick out and just be clipped
MASK_STRETCH = 0.05  # a mask may have any size, but its shape must be the image's to within this share


class Verified(NamedTuple):
    sample: Sample
    size: tuple[int, int]  # (0, 0) if the image is unusable
    digest: str | None


def verify(listing: Listing, split: str, seen: dict[str, tuple[str, str]]) -> Iterator[Verified]:
    """Each sample of a split as it really is. `seen` maps content to its first (split, file), across calls."""
    samples = _once_each(listing, split)

    def verify_chunk(chunk: list[Sample]) -> tuple[list[Verified], Listing]:
        found = replace(listing, problems=[])  # a list for each thread keeps the problems in order
        return [_verify(found, split, sample) for sample in chunk], found

    chunks = iter(lambda: list(itertools.islice(samples, CHUNK)), [])
    threads = min(32, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:  # Pillow and hashlib release the GIL
        while wave := list(itertools.islice(chunks, 4 * threads)):
            for results, found in pool.map(verify_chunk, wave):
                listing.problems += found.problems
                for result in results:
                    if result.digest:
                        _note_duplicate(listing, split, result.sample.origin, result.digest, seen)
                    yield result


def _once_each(listing: Listing, split: str) -> Iterator[Sample]:
    names = set()
    for sample in listing.splits[split]:
        if not stays_inside(sample.name):
            listing.reject(split, sample.origin, "its path leads out of the data folder")
        elif sample.name in names:
            listing.note(sample.origin, "duplicate: listed twice, used once", split)
        else:
            names.add(sample.name)
            yield sample


def _note_duplicate(
    listing: Listing, split: str, file: str, key: str, seen: dict[str, tuple[str, str]]
) -> None:
    if key not in seen:
        seen[key] = split, file
        return
    first_split, first = seen[key]
    reason = f"duplicate of {first}"
    if first_split != split:
        reason = f"in two splits: this {split} image is a duplicate of {first} in {first_split}"
    listing.note(file, reason, split)


def _verify(listing: Listing, split: str, sample: Sample) -> Verified:
    try:
        encoded = read_sample(listing.root, sample)
        with opened(encoded) as image:
            size, ordinary = image.size, image.format == "JPEG" and image.mode in ("RGB", "L")
            image.draft(None, (1, 1))  # a JPEG's whole stream is still read, at a fraction of the cost
            image.load()
            to_rgb(image)
    except BadImageError as error:
        listing.reject(split, sample.origin, str(error))
        return Verified(sample._replace(boxes=(), masks=(), ignore=None), (0, 0), None)

    key = digest(encoded)
    boxes = _usable_boxes(listing, split, sample, size)
    usable = [_usable_mask(listing, split, mask, size) for mask in (*sample.masks, sample.ignore) if mask]
    if not all(usable):
        sample = sample._replace(masks=(), ignore=None)
    sample = sample._replace(boxes=boxes, frame=sample.frame or size, jpeg_digest=key if ordinary else None)
    return Verified(sample, size, key)


def _usable_boxes(listing: Listing, split: str, sample: Sample, size: tuple[int, int]) -> tuple[Box, ...]:
    frame = sample.frame or size
    if frame != size:
        reason = "size mismatch: listed as {:g} x {:g}, but {} x {}".format(*frame, *size)
        if frame == size[::-1] and not listing.published:  # scaling cannot mend that
            listing.reject_truth(split, sample.origin, f"{reason}, so its boxes are for a rotated image")
            return ()
        listing.note(sample.origin, reason, split)
    boxes = []
    for box in dict.fromkeys(sample.boxes):
        fault, meaningless = _box_fault(box, frame)
        if fault:
            reason = "bad box ({:g}, {:g}, {:g}, {:g}): ".format(*box) + fault
            if meaningless or not listing.published:
                listing.reject_truth(split, sample.origin, reason)
                continue
            listing.note(sample.origin, reason, split)
        x0, y0, x1, y1 = (min(max(value, 0), frame[i % 2] - 1) for i, value in enumerate(box))
        boxes.append((x0, y0, x1, y1) if listing.clip_boxes else box)
    return tuple(boxes)


def _box_fault(box: Box, frame: tuple[float, float]) -> tuple[str | None, bool]:
    """What is wrong with a box, and whether it then marks nothing at all."""
    x0, y0, x1, y1 = box
    if x1 < x0 or y1 < y0:
        return "its corners are inverted", True
    if max(box) <= 1 < min(frame) and any(value % 1 for value in box):
        return "it is in shares of the image, not in pixels", True
    if x0 >= frame[0] or y0 >= frame[1] or min(x1, y1) < 0:
        return "it lies outside the image", True
    if x1 == x0 or y1 == y0:
        return "it has no area", False
    if any(abs(value / frame[i % 2] - 0.5) > 0.5 + OVERHANG for i, value in enumerate(box)):
        return "it overflows the image", False
    return None, False


def _usable_mask(listing: Listing, split: str, file: str, size: tuple[int, int]) -> bool:
    try:
        with opened(read_bytes(listing.root / file)) as image:
            width, height = image.convert("L").size
    except BadImageError as error:
        listing.reject_truth(split, file, f"mask: {error}")
        return False
    if abs(width * size[1] / (height * size[0]) - 1) <= MASK_STRETCH:
        return True
    reason = f"size mismatch: the mask is {width} x {height}, but its image is {size[0]} x {size[1]}"
    if listing.published:
        listing.note(file, reason, split)
    else:
        listing.reject_truth(split, file, reason)
    return listing.published
