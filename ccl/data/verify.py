"""Opening every listed image once, so that no bad file is first met in the middle of a run."""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ccl.data.images import BadImageError, digest, opened, read_mask, read_sample
from ccl.data.samples import Box, Listing, Problem, Sample
from ccl.files import stays_inside

CHUNK = 64
OVERHANG = 0.1  # share of the frame by which a box may stick out and just be clipped


class Verified(NamedTuple):
    sample: Sample
    size: tuple[int, int]  # (0, 0) if the image is unusable
    digest: str | None
    faults: list[tuple[str, str, bool]]  # file, reason, and whether it spoils an evaluation


def verify(listing: Listing, split: str, seen: dict[str, tuple[str, str]]) -> Iterator[Verified]:
    """Each sample of a split as it really is. `seen` maps content to its first (split, file), across calls."""
    samples = _once_each(listing, split)

    def verify_chunk(chunk: list[Sample]) -> list[Verified]:
        return [_verify(listing.root, sample, listing.clip_boxes) for sample in chunk]

    chunks = iter(lambda: list(itertools.islice(samples, CHUNK)), [])
    threads = min(32, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:  # Pillow and hashlib release the GIL
        while wave := list(itertools.islice(chunks, 4 * threads)):
            for result in itertools.chain.from_iterable(pool.map(verify_chunk, wave)):
                listing.problems += [Problem(file, why, split, spoils) for file, why, spoils in result.faults]
                if result.digest:
                    _note_duplicate(listing, split, result.sample.origin, result.digest, seen)
                yield result


def _once_each(listing: Listing, split: str) -> Iterator[Sample]:
    names = set()
    for sample in listing.splits[split]:
        if not stays_inside(sample.name):
            listing.reject(split, sample.origin, "its path leads out of the data folder")
        elif sample.name in names:
            listing.problems.append(Problem(sample.origin, "duplicate: listed twice, used once", split))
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
    listing.problems.append(Problem(file, reason, split))


def _verify(root: Path, sample: Sample, clip: bool) -> Verified:
    try:
        encoded = read_sample(root, sample)
        with opened(encoded) as image:
            size, ordinary = image.size, image.format == "JPEG" and image.mode in ("RGB", "L")
            image.draft(None, (1, 1))  # a JPEG's whole stream is still read, at a fraction of the cost
            image.load()
    except BadImageError as error:
        return Verified(
            sample._replace(boxes=(), masks=()), (0, 0), None, [(sample.origin, str(error), True)]
        )

    faults = []
    frame = tuple(sample.frame or size)
    if frame != size:
        reason = "size mismatch: listed as {:g} x {:g}, but {} x {}".format(*frame, *size)
        swapped = frame == size[::-1]  # scaling cannot mend that: the boxes are for a rotated image
        faults.append((sample.origin, reason + ", so its boxes are rotated" * swapped, swapped and clip))
    boxes = []
    for box in dict.fromkeys(sample.boxes):
        if fault := _box_fault(box, frame):
            faults.append((sample.origin, "bad box ({:g}, {:g}, {:g}, {:g}): ".format(*box) + fault, clip))
        if not clip:
            boxes.append(box)
        elif not fault:
            boxes.append(tuple(min(max(v, 0), frame[i % 2] - 1) for i, v in enumerate(box)))  # type: ignore
    for mask in filter(None, (*sample.masks, sample.ignore)):
        try:
            read_mask(root / mask, 1)
        except BadImageError as error:
            faults.append((mask, f"mask: {error}", True))
            sample = sample._replace(masks=(), ignore=None)
    key = digest(encoded)
    sample = sample._replace(
        boxes=tuple(boxes), frame=(frame[0], frame[1]), jpeg_digest=key if ordinary else None
    )
    return Verified(sample, size, key, faults)


def _box_fault(box: Box, frame: tuple[float, ...]) -> str | None:
    x0, y0, x1, y1 = box
    if x1 < x0 or y1 < y0:
        return "its corners are inverted"
    if max(box) <= 1 < min(frame) and any(value % 1 for value in box):
        return "it is in shares of the image, not in pixels"
    if x0 >= frame[0] or y0 >= frame[1] or min(x1, y1) < 0:
        return "it lies outside the image"
    if any(abs(value / frame[i % 2] - 0.5) > 0.5 + OVERHANG for i, value in enumerate(box)):
        return "it overflows the image"
    return None
