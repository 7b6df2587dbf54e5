"""Time and added memory of the index: its first build, and a later start at 1.28 and 12.8 million entries.

The data is tiny JPEG files in Kaggle's ILSVRC layout, with 1,000 classes and 50,000 validation images.
A cache with more entries than there are files is made by repeating the real one's training rows, and its
row says so. Each figure comes from a fresh process, after its imports, with the files in the page cache.
"""

import argparse
import io
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from ccl.config import LoaderConfig
from ccl.data.index import COLUMNS, cache_file, load_index, read_arrays, write_arrays
from ccl.data.sampler import Sampler
from ccl.data.splits import assign_roles

CLASSES, VAL_IMAGES = 1000, 50_000
BOXED_SHARE = 0.42  # of ILSVRC's training images
LATER_SIZES = (1_280_000, 12_800_000)


def write_data(root: Path, images: int) -> None:
    """Each file ends with its own name, so that none is a duplicate."""
    Image.new("RGB", (16, 16)).save(jpeg := io.BytesIO(), "JPEG")
    wnids = [f"n{label:08d}" for label in range(CLASSES)]
    root.mkdir()
    (root / "LOC_synset_mapping.txt").write_text("\n".join(wnids))
    for split, count in (("train", images), ("val", VAL_IMAGES)):
        rows = ["ImageId,PredictionString"]
        for number in range(count):
            wnid = wnids[number * CLASSES // count]
            stem = f"{wnid}_{number}" if split == "train" else f"ILSVRC2012_val_{number:08d}"
            folder = root / "ILSVRC/Data/CLS-LOC" / split / (wnid if split == "train" else "")
            if number == 0 or wnid != wnids[(number - 1) * CLASSES // count]:
                folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{stem}.JPEG").write_bytes(jpeg.getvalue() + stem.encode())
            if split == "val" or number * BOXED_SHARE % 1 < BOXED_SHARE:
                rows.append(f"{stem},{wnid} 1 2 12 13")
        (root / f"LOC_{split}_solution.csv").write_text("\n".join(rows))


def repeat_training_rows(root: Path, source: Path, target: Path, entries: int) -> None:
    arrays = read_arrays(cache_file(root, source))
    columns, records = arrays["train.columns"].view(COLUMNS), arrays["train.records"]
    copy, row = np.divmod(np.arange(entries), len(columns))
    columns = columns[row]
    columns["start"] += copy * len(records)
    columns["key"] = np.random.default_rng(0).integers(2**32, size=entries)
    records = np.resize(records, columns["start"][-1] + columns["bytes"][-1])
    cache_file(root, target).parent.mkdir(parents=True, exist_ok=True)
    write_arrays(cache_file(root, target), arrays | {"train.columns": columns, "train.records": records})


def first_build(root: Path, cache: Path) -> int:
    return len(load_index(root, cache=cache).splits["train"])


def later_start(root: Path, cache: Path) -> int:
    index = load_index(root, cache=cache)
    train = assign_roles(index, holdout=0.1).train
    assert train is not None
    plan = next(Sampler(train, LoaderConfig(), seed=0, batch_size=256).plans(range(1)))
    assert all((root / train[position].file).is_file() for position in plan.indices)
    return len(index.splits["train"])


def memory_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measured(step: Callable[[Path, Path], int], root: Path, cache: Path) -> dict[str, object]:
    held, wall, cpu = memory_mb("VmRSS"), time.perf_counter(), time.process_time()
    return {
        "step": step.__name__,
        "training_entries": step(root, cache),
        "seconds": time.perf_counter() - wall,
        "cpu_seconds": time.process_time() - cpu,
        "added_peak_mb": memory_mb("VmHWM") - held,
        "cache_mb": cache_file(root, cache).stat().st_size / 2**20,
    }


def in_fresh_process(step: Callable[[Path, Path], int], root: Path, cache: Path) -> dict[str, object]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, step, root, cache).result()


def main() -> None:
    from benchmarks.harness import save  # the measured processes import this file, and need no PyTorch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--images", type=int, default=20_000, help="training files to write, 4 kB of disk each"
    )
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as folder:
        root, real, repeated = (Path(folder, name) for name in ("data", "real", "repeated"))
        write_data(root, images)
        rows = [
            in_fresh_process(step, root, real) | {"source": "files"} for step in (first_build, later_start)
        ]
        for entries in (size for size in LATER_SIZES if size > images):
            repeat_training_rows(root, real, repeated, entries)
            source = f"index of {images} files, repeated"
            rows.append(in_fresh_process(later_start, root, repeated) | {"source": source})
    save("index", rows)


if __name__ == "__main__":
    main()
