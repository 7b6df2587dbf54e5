"""The next point of a stage: from the grid, or from Optuna. It follows from the past points alone."""

import itertools
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from ccl_tune.space import Range, Settings, Space, corners, has_range

RANDOM_START = 4  # scores that TPE waits for
ATTEMPTS = 30  # at a point that has not been tried, where a range of integers has few


def propose(
    space: Space, draws: int, tried: Sequence[Settings], scores: Sequence[tuple[Settings, float]], seed: int
) -> Settings | None:
    """A point that is not among `tried`, or None when the stage has had them all."""
    if not has_range(space):
        return next(itertools.islice(corners(space), len(tried), None), None)
    if len(tried) >= draws:
        return None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {key: _distribution(values) for key, values in space.items()}
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_START)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for settings, score in scores:
        study.add_trial(optuna.trial.create_trial(params=settings, distributions=distributions, value=score))
    for attempt in range(ATTEMPTS):
        if (point := study.ask(distributions).params) not in tried:
            return point
        study.sampler = optuna.samplers.RandomSampler(seed=(seed + attempt) % 2**32)
    return None


def _distribution(values: list[Any] | Range) -> optuna.distributions.BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(values)
    if isinstance(values.low, int):
        return IntDistribution(values.low, int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)
