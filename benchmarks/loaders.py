"""The loaders alone, from JPEG files to 224 x 224 batches on the device: `python -m benchmarks.loaders`.

The baseline is torchvision's ImageFolder and transforms under a DataLoader with as many workers.
"""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from torch import Tensor

from benchmarks.harness import DEVICE, measure, save
from benchmarks.photos import write_photos
from benchmarks.plain_training import plain_loader
from ccl.data.index import load_index
from ccl.data.loader import MOST_WORKERS, load_batches, resolve_loader
from ccl.data.sampler import Sampler
from ccl.errors import UserError
from ccl.recipes import load_recipe
from ccl.world import cores_per_rank, local_device

BATCH = 72
WORKERS = min(cores_per_rank(), MOST_WORKERS)


def batches(name: str, augment: str, folder: Path) -> Iterator[Tensor]:
    config = load_recipe("ilsvrc/resnet50", {"loader.augment": augment, "loader.workers": WORKERS})
    if name == "torchvision":
        return (images.to(DEVICE, non_blocking=True) for images, _ in plain_loader(config, folder, WORKERS))
    settings, split = config.loader.model_copy(update={"backend": name}), load_index(folder).splits["train"]
    resolve_loader(settings, DEVICE)
    plans = Sampler(split, settings, 0, BATCH).plans(range(10**6))
    return (batch.images for batch in load_batches(split, plans, 224, settings, local_device()))


def main() -> None:
    rows, baselines = [], {}
    with tempfile.TemporaryDirectory() as folder:
        data = write_photos(Path(folder), classes=10, train=BATCH * WORKERS * 12)
        for augment, name in itertools.product(("crop", "rand_augment"), ("torchvision", "torch", "dali")):
            try:
                stream = batches(name, augment, data)
            except UserError as error:
                print(f"Skipped {name}: {error}")
                continue
            with closing(stream):
                first = next(stream)
                assert first.shape == (BATCH, 3, 224, 224) and first.float().std() > 0.1
                # Workers finish in bursts, so one timing is a batch from each, twice.
                timing = measure(lambda: [next(stream) for _ in range(2 * WORKERS)], seconds=0, warmup=1)  # noqa: B023
            speed = 2e3 * WORKERS * BATCH / timing["ms"]
            baseline = baselines.setdefault(augment, speed)  # torchvision comes first
            row = {"augment": augment, "loader": name, "images_per_s": speed, "speedup": speed / baseline}
            rows.append(row | {"spread": timing["ms_p80"] / timing["ms_p20"] - 1})
    save("loaders", rows)


if __name__ == "__main__":
    main()
