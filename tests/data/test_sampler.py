import numpy as np
import pytest

from ccl.config import LoaderConfig
from ccl.data import augment
from ccl.data.index import COLUMNS, Split
from ccl.data.sampler import Sampler


def sampler(images=1000, batch=24, seed=0, **settings):
    columns = np.zeros(images, COLUMNS)
    columns["width"], columns["height"] = np.random.default_rng(0).integers(200, 600, (2, images))
    split = Split("train", None, columns, None)
    return Sampler(split, LoaderConfig(**{"augment": "rand_augment"} | settings), seed, batch)


def joined(plans):
    return [np.concatenate(part) for part in zip(*plans, strict=True)]


@pytest.mark.parametrize(("ranks", "accumulation"), [(2, 1), (3, 2), (1, 4), (24, 1)])
def test_the_global_batch_is_the_same_at_any_world_size(ranks, accumulation):
    source = sampler()
    for step in (0, 40, 41, 100):
        shares = [
            list(source.plans(range(step, step + 1), rank, ranks, accumulation)) for rank in range(ranks)
        ]
        together = joined(plan for micro_step in zip(*shares, strict=True) for plan in micro_step)
        assert all(map(np.array_equal, together, next(source.plans(range(step, step + 1)))))


def test_each_epoch_is_a_new_shuffle_of_the_whole_set():
    source = sampler(batch=25)
    first, second = (joined(source.plans(range(start, start + 40)))[0] for start in (0, 40))
    assert sorted(first) == sorted(second) == list(range(1000))
    other_seed = joined(sampler(batch=25, seed=1).plans(range(40)))[0]
    for other in (second, other_seed, np.arange(1000)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.1


def test_a_samples_augmentation_does_not_depend_on_the_batch_size():
    assert all(
        map(
            np.array_equal, joined(sampler(batch=10).plans(range(5))), next(sampler(batch=50).plans(range(1)))
        )
    )


def test_random_resized_crops_keep_their_bounds():
    source = sampler(batch=1000, min_area=0.4)
    plan = next(source.plans(range(1)))
    rows, sides = source.split.columns[plan.indices], plan.windows[:, 2:] - plan.windows[:, :2]
    cropped = (sides < 1).any(1)
    ratios = (sides[:, 0] * rows["width"] / (sides[:, 1] * rows["height"]))[cropped]
    assert cropped.mean() > 0.7 and plan.windows.min() >= 0 and plan.windows.max() <= 1
    assert 0.4 <= sides.prod(1).min() < 0.42
    assert 0.75 <= ratios.min() < 0.78 and 1.3 < ratios.max() <= 4 / 3
    assert 0.45 < plan.flips.mean() < 0.55
    assert np.bincount(plan.operations.ravel()).min() > 0.7 * 2000 / len(augment.OPERATIONS)


def test_none_turns_randomness_off():
    plan = next(sampler(augment="none").plans(range(1)))
    assert (plan.windows == [0, 0, 1, 1]).all() and not plan.flips.any() and not plan.operations.size
