"""P@K% and MAP@K% by the rule of Wang et al., who published CUFED."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ccl.albums.config import AlbumEvalConfig
from ccl.albums.data import name_key
from ccl.albums.records import Album
from ccl.albums.sampler import uniform

PERCENTS = (10, 20, 30)
REPEATS = 20  # ways in which the true scores' ties are broken


def top_count(photos: int, percent: int, cut: str) -> int:
    return max(1, photos * (percent + (cut == "wang")) // 100)


def ranking(importance: np.ndarray) -> np.ndarray:
    """The photos, best first. Ties keep the album's order."""
    return np.argsort(-importance, kind="stable")


def true_rankings(album: Album, config: AlbumEvalConfig) -> np.ndarray:
    """[REPEATS, T]: the photos by their human scores, best first, with ties broken at random."""
    noise = 2 * uniform(name_key(album), 0, REPEATS * len(album.photos)).reshape(REPEATS, -1) - 1
    return np.lexsort((-noise, -(album.score_array() + config.tie_noise * noise)))


def ranking_metrics(
    albums: Sequence[Album], importances: Sequence[np.ndarray], config: AlbumEvalConfig
) -> dict[str, Any]:
    """In percent, over the albums that have scores; nothing if none has.

    P@K% pools the albums' overlaps of predicted and true top k. MAP@K% is the mean over albums of the average
    precision with which the whole predicted order retrieves the true top k.
    """
    sums = {percent: np.zeros(3) for percent in PERCENTS}
    scored = [(album, values) for album, values in zip(albums, importances, strict=True) if album.scores]
    for album, importance in scored:
        places = 1 + ranking(importance).argsort()[true_rankings(album, config)]
        for percent, total in sums.items():
            k = top_count(len(importance), percent, config.cut)
            found = np.sort(places[:, :k])
            total += (found <= k).sum() / REPEATS, k, (np.arange(1, k + 1) / found).mean()
    if not scored:
        return {}
    precision = {str(percent): float(100 * hits / k) for percent, (hits, k, _) in sums.items()}
    return {
        "scored_albums": len(scored),
        "precision_at": precision,
        "mean_precision": sum(precision.values()) / len(precision),
        "map_at": {str(percent): float(100 * total[2] / len(scored)) for percent, total in sums.items()},
    }
