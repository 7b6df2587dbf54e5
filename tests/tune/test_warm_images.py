import shutil

import numpy as np
import torch

from ccl.config import LoaderConfig
from ccl.data.index import load_index
from ccl.data.loader import load_batches
from ccl.data.sampler import fixed_plan
from ccl_tune.scoring import WarmImages


def test_they_equal_the_loaders_batches_and_outlast_the_files(scenes, tmp_path, device):
    data = shutil.copytree(scenes, tmp_path / "data")
    split = load_index(data).splits["val"]
    plans = [fixed_plan(np.array(indices)) for indices in ([7, 0, 3], [9, 7])]
    warm, rest = WarmImages(split), (LoaderConfig(workers=0), device)
    for size in (32, 48):
        expected = list(load_batches(split, plans, size, *rest))
        assert torch.equal(next(warm.load(split, plans, size, *rest)).images, expected[0].images)
    shutil.rmtree(data)
    for batch, cold in zip(warm.load(split, plans, 48, *rest), expected, strict=True):
        assert torch.equal(batch.images, cold.images) and batch.images.stride() == cold.images.stride()
        assert torch.equal(batch.labels, cold.labels)
