"""`ccl score`: any method's saved score maps against wsolevaluation's metadata."""

import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from ccl.config import DEFAULT_THRESHOLD
from ccl.console import progress, say
from ccl.data.layouts import wsol
from ccl.data.samples import Listing, Sample
from ccl.errors import UserError
from ccl.evaluation.scoremaps import load_scoremap
from ccl.evaluation.scoring import FRAME, OVERLAPS, Rules, Scores, score_batch
from ccl.evaluation.tally import Tally
from ccl.files import json_lines, make_result_folder
from ccl.results import PER_IMAGE, publish
from ccl.world import cores_per_rank, local_device

BATCH = 64


def score(
    scoremap_root: Path,
    metadata_root: Path,
    mask_root: Path,
    dataset_name: str | None,
    split: str,
    out: Path | None,
    cam_curve_interval: float,
    multi_contour_eval: bool,
    multi_iou_eval: bool,
    iou_threshold_list: Sequence[int],
    threshold: float | None,
) -> dict[str, Any]:
    if not 1e-5 <= cam_curve_interval < 1:
        raise UserError(f"--cam_curve_interval must be from 0.00001 to below 1, not {cam_curve_interval}")
    if not all(0 <= overlap <= 100 for overlap in iou_threshold_list):
        raise UserError("--iou_threshold_list takes percentages, such as 30 50 70")
    if not 0 <= (threshold or 0) < 1:
        raise UserError(f"--threshold must be from 0 to below 1, not {threshold}")
    samples = _samples(metadata_root, mask_root, dataset_name, split)
    overlaps = tuple(sorted({*OVERLAPS, *iou_threshold_list}))
    rules = Rules(
        DEFAULT_THRESHOLD if threshold is None else threshold, step=cam_curve_interval, overlaps=overlaps
    )
    tally, device, resized = Tally(rules), local_device(), 0
    batches = [samples[start : start + BATCH] for start in range(0, len(samples), BATCH)]
    with (
        json_lines(out and make_result_folder(out) / PER_IMAGE) as write,
        _on_all_cores(
            functools.partial(_score_files, scoremap_root, rules, device), batches, device
        ) as scored,
        progress("Scoring", len(samples)) as advance,
    ):
        for scores, changed in scored:
            tally.add(scores)
            for row in scores.rows:
                write(row)
            resized += changed
            advance(len(scores.rows))
    if resized:
        say(f"{resized} map(s) were not {FRAME} x {FRAME}, and were resized.")

    results = tally.results("default" if threshold is None else "setting") | {
        "split": split,
        "resized": resized,
    }
    if tally.with_boxes:  # the one figure that wsolevaluation prints
        chosen = iou_threshold_list if multi_iou_eval else [50]
        results["localization"] = float(
            np.mean([tally.curve(iou, multi_contour_eval).max() for iou in chosen])
        )
    elif "pxap" in results:
        results["localization"] = results["pxap"]
    return publish(results, out)


def _score_files(root: Path, rules: Rules, device: torch.device, batch: list[Sample]) -> tuple[Scores, int]:
    """The scores, and how many of the maps had to be resized."""
    maps, changed = zip(*(load_scoremap(root, sample.name) for sample in batch), strict=True)
    return score_batch(torch.from_numpy(np.stack(maps)).to(device), batch, Path(), rules), sum(changed)


@contextmanager
def _on_all_cores(
    work: Callable[[Any], Any], batches: list[Any], device: torch.device
) -> Iterator[Iterator[Any]]:
    """The results in order. Threads would queue for the interpreter; forked processes need not import again."""
    workers = min(cores_per_rank(), len(batches))
    if workers == 1 or device.type == "cuda" or sys.platform != "linux":
        yield map(work, batches)
        return
    cv2.setNumThreads(1)  # its pool's threads would not survive the fork
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), torch.set_num_threads, (1,))
    try:
        yield pool.map(work, batches)
    finally:
        pool.shutdown(cancel_futures=True)


def _samples(metadata_root: Path, mask_root: Path, dataset_name: str | None, split: str) -> list[Sample]:
    """The roots may stop above the data set's own folder, or name it."""
    name = dataset_name or ""
    folders = [metadata_root / name / split, metadata_root / split, metadata_root]
    folder = next((folder for folder in folders if (folder / "image_ids.txt").is_file()), None)
    if folder is None:
        raise UserError(
            f"{folders[0] / 'image_ids.txt'} is missing: check --metadata_root, --dataset_name and --split"
        )
    masks = next(
        (path for path in (mask_root / (name or "OpenImages"), mask_root / "OpenImages") if path.is_dir()),
        mask_root,
    )
    listing = Listing(Path())
    listed = wsol.read_split(listing, folder, str(masks), labelled=False)
    samples = list({sample.name: sample for sample in listed}.values())
    for problem in listing.problems:
        raise UserError(f"{problem.file}: {problem.reason}")
    for sample in samples:
        if sample.boxes and sample.frame is None:
            raise UserError(f"{folder / 'image_sizes.txt'} gives no size for {sample.name}")
    if not any(sample.boxes or sample.masks for sample in samples):
        raise UserError(f"{folder / 'localization.txt'} lists no boxes or masks to score against")
    return samples
