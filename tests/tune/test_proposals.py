import math
import statistics

import pytest

from ccl_tune.space import Range

propose = pytest.importorskip("ccl_tune.proposals", reason="Optuna is not installed").propose


def explore(space, draws, score):
    tried = []
    while point := propose(space, draws, tried, [(point, score(point)) for point in tried], seed=len(tried)):
        tried.append(point)
    return tried


def test_a_range_is_searched_towards_the_best_scores_and_away_from_failures():
    def score(point):
        return -math.inf if point["x"] > 1 else -abs(math.log10(point["x"]) + 3)

    tried = explore({"x": Range(1e-6, 1e6, log=True)}, 30, score)
    assert len(tried) == 30
    assert statistics.median(map(score, tried[15:])) > -1.5  # half of all random draws would fail


def test_a_small_range_of_integers_ends_without_repeating_a_point():
    tried = explore({"epochs": Range(1, 3)}, 10, lambda point: point["epochs"])
    assert sorted(point["epochs"] for point in tried) == [1, 2, 3]
