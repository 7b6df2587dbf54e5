import numpy as np
import pytest
import torch

from ccl.config import LoaderConfig
from ccl.data.geometry import WHOLE
from ccl.data.images import read_mask
from ccl.data.index import load_index
from ccl.data.loader import load_batches
from ccl.data.sampler import fixed_plan
from ccl.data.samples import Sample
from ccl.evaluation.scoring import Rules, score_batch
from ccl.evaluation.swapping import Swapper, donors
from ccl.evaluation.tally import Tally


def test_the_share_outside_the_boxes_by_hand(tmp_path):
    maps = torch.zeros(2, 224, 224)
    maps[:, 10:20, 30:70] = 1
    boxes = [((30, 10, 39, 19),), ((30, 10, 49, 19), (40, 0, 59, 223))]  # these overlap
    samples = [Sample(str(n), "", 0, own, (224, 224)) for n, own in enumerate(boxes)]
    tally = Tally(Rules(0.5))
    tally.add(scores := score_batch(maps, samples, tmp_path, tally.rules))
    assert [row["outside_share"] for row in scores.rows] == [75, 25]
    assert tally.results("setting")["outside_share"] == 50


def test_a_mask_counts_before_a_box(scenes):
    sample = load_index(scenes).splits["test"][0]
    mask = read_mask(scenes / sample.masks[0], 224, WHOLE)
    maps = torch.rand(1, 224, 224, generator=torch.Generator().manual_seed(0))
    (row,) = score_batch(maps, [sample], scenes, Rules(0.5)).rows
    assert row["outside_share"] == pytest.approx(
        100 * maps[0][~mask].sum().item() / maps.sum().item(), abs=0.01
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_donor_is_always_of_another_class(scenes, seed):
    split = load_index(scenes).splits["train"]
    split = split.select("some", np.random.default_rng(seed).permutation(60)[:25])
    split = split.relabel(np.array([0, 0, 0, 3, 7]))  # one class has most images
    labels = split.columns["label"]
    assert (labels[donors(split)] != labels).all() and len(set(donors(split))) > 5


def test_the_object_stays_and_the_donors_own_does_not_come_along(scenes):
    split = load_index(scenes).splits["val"]
    arguments = split, [fixed_plan(np.arange(10))], 64, LoaderConfig(), torch.device("cpu")
    (plain,), (swapped,) = load_batches(*arguments), Swapper(donors(split)).load(*arguments)
    masks = [torch.from_numpy(read_mask(scenes / split[i].masks[0], 64, WHOLE)) for i in range(10)]
    for own, (image, donor) in enumerate(zip(swapped.images, donors(split), strict=True)):
        assert torch.equal(image[:, masks[own]], plain.images[own][:, masks[own]])
        neither = ~masks[own] & ~masks[donor]
        assert torch.equal(image[:, neither], plain.images[donor][:, neither])
        assert len(image[:, masks[donor] & ~masks[own]].T.unique(dim=0)) <= 1
