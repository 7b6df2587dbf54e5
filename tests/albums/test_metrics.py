"""The ranking metrics, the event pairs and the sampler, against answers worked out by hand."""

from collections import Counter

import numpy as np
import pytest
import torch

from ccl.albums.config import AlbumEvalConfig, AlbumTrainConfig
from ccl.albums.metrics import ranking_metrics, top_count
from ccl.albums.network import Output
from ccl.albums.pairs import found_pairs, labelled_pairs
from ccl.albums.sampler import PADDING, AlbumSampler
from ccl.albums.saved import AlbumModel
from tests.albums.support import album, settings

RULES = AlbumEvalConfig()


def scored(scores, name="a", events=("a",)):
    return album(name, list(events), np.zeros((len(scores), 1)), scores)


def test_the_cut():
    assert [top_count(photos, 10, "wang") for photos in (1, 18, 19, 50, 100)] == [1, 1, 2, 5, 11]
    assert [top_count(photos, 10, "floor") for photos in (1, 18, 19, 50, 100)] == [1, 1, 1, 5, 10]


def test_precision_pools_the_albums_and_map_averages_them():
    ten, five = scored(-np.arange(10)), scored(-np.arange(5))
    places = np.array([2, 1, 6, 3, 4, 5, 7, 8, 9, 10]), np.arange(5)  # k is 1, 2, 3 and 1, 1, 1
    unscored = album("b", ["a"], np.zeros((3, 1)))
    found = ranking_metrics([ten, unscored, five], [-places[0], np.zeros(3), -places[1]], RULES)
    assert found["scored_albums"] == 2
    assert found["precision_at"] == pytest.approx({"10": 100 * 1 / 2, "20": 100 * 3 / 3, "30": 100 * 3 / 4})
    first = {"10": 1 / 2, "20": 1, "30": (1 + 1 + 3 / 6) / 3}
    assert found["map_at"] == pytest.approx({key: 50 * (value + 1) for key, value in first.items()})


def test_tied_predictions_keep_the_albums_order():
    assert ranking_metrics([scored(-np.arange(40))], [np.zeros(40)], RULES)["mean_precision"] == 100
    assert ranking_metrics([scored(np.arange(40))], [np.zeros(40)], RULES)["mean_precision"] == 0


@pytest.mark.parametrize("noise", [0, 0.02])
def test_tied_scores_are_broken_at_random(noise):
    albums = [scored([1, 1, 1, 1, 0, 0, 0, 0, 0], str(i)) for i in range(100)]
    found = ranking_metrics(albums, [-np.arange(9)] * 100, AlbumEvalConfig(tie_noise=noise))["precision_at"]
    assert found == pytest.approx({"10": 25, "20": 25, "30": 50}, abs=2.5)


def test_a_random_order_scores_chance():
    random = np.random.default_rng(0)
    albums = [scored(random.integers(-2, 3, random.integers(30, 71)), str(i)) for i in range(600)]
    found = ranking_metrics(albums, [random.random(len(each.photos)) for each in albums], RULES)
    assert found["precision_at"] == pytest.approx({"10": 10, "20": 20, "30": 30}, abs=1.2)


def test_event_pairs():
    class FirstPhotoWins(AlbumModel):
        def predict(self, albums):
            return [Output(torch.zeros(1, 3), -torch.arange(3.0).view(1, 3, 1), None) for _ in albums]

    albums = [scored([2, 0, 0], events="ab"), scored([0, 2, 0], events="b"), scored([0, 0, 2], events="cab")]
    table = torch.zeros(9, 3)
    table[4] = torch.tensor([0.1, 2, 0.5])
    table[6:] = torch.tensor([[0, 5, 0], [0, 5, 0], [1, 4, 2]])  # 4 is low in its column, and 1 is high
    model = FirstPhotoWins(None, settings(), list("abc"), None)
    assert found_pairs(model, albums, table) == {("b", "c"): 1, ("a", "c"): 1}
    assert labelled_pairs(albums) == {("a", "b"): 1}


def sampler(events, lengths, seed=0, batch=12, **changes):
    albums = [scored(np.zeros(count), events=each) for each, count in zip(events, lengths, strict=True)]
    return AlbumSampler(albums, AlbumTrainConfig(**changes), seed, batch, noise=3)


@pytest.mark.parametrize("seed", range(5))
def test_a_sample_is_a_sorted_subset_with_a_partner_of_other_events(seed):
    lengths, events = np.random.default_rng(seed).integers(1, 40, 6), ["a", "a", "ab", "b", "c", "abc"]
    owner, drawn = np.repeat(range(6), lengths), sampler(events, lengths, seed)
    albums, pairs = Counter(), set()
    for draw in drawn.draws(range(3 * drawn.steps_per_epoch)):
        for sides in zip(draw.rows, draw.partner_rows, strict=True):
            own, other = (side[: (side != PADDING).sum()] for side in sides)
            for rows in (own, other)[: 1 + bool(len(other))]:
                [index] = set(owner[rows])
                assert len(rows) == min(16, lengths[index]) and rows[0] >= 0 and (np.diff(rows) > 0).all()
            albums[owner[own[0]]] += 1
            pairs.add((owner[own[0]], owner[other[0]] if len(other) else None))
    assert albums == dict.fromkeys(range(6), 3 * 20)
    assert pairs == {(5, None)} | {
        (i, j) for i, j in np.ndindex(6, 6) if set(events[i]).isdisjoint(events[j])
    }


def test_every_photo_is_as_likely_as_any_other():
    rows = np.concatenate([draw.rows for draw in sampler("ab", [40, 40]).draws(range(300))])
    assert np.bincount(rows.ravel()) == pytest.approx([300 * 12 * 16 / 80] * 80, rel=0.13)
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_ranks_and_micro_steps_share_out_the_same_batch_from_any_step():
    whole = list(sampler("abc", [5, 30, 20]).draws(range(8)))[6]
    shared = sampler("abc", [5, 30, 20], accumulation=3)
    parts = [
        part
        for step in zip(*(shared.draws(range(6, 7), rank, 2) for rank in range(2)), strict=True)
        for part in step
    ]
    for field, pieces in zip(whole, zip(*parts, strict=True), strict=True):
        assert np.array_equal(field, np.concatenate(pieces))
