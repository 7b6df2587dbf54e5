"""The paper's Table 4: pairs of events that people give to one album, and that the table finds for one photo."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ccl.albums.metrics import ranking, top_count, true_rankings
from ccl.albums.records import Album
from ccl.albums.saved import AlbumModel

Pair = tuple[str, ...]


def found_pairs(model: AlbumModel, albums: Sequence[Album], table: Tensor) -> Counter[Pair]:
    """`table` is S*, with a row for each photo of the training `albums`.

    A photo counts if people put it in its album's top 10% and the relevance does not. Its own event is paired
    with the other one in which its β* is highest.
    """
    config, pairs = model.config, Counter[Pair]()
    parts = table.split([len(album.photos) for album in albums])
    for album, output, rows in zip(albums, model.predict(albums), parts, strict=True):
        if not album.scores:
            continue
        k = top_count(len(album.photos), 10, config.eval.cut)
        relevant = ranking(output.importance("max")[0].numpy())[:k]
        log_beta = (config.loss.sharpness * rows).log_softmax(0)
        log_beta[:, model.events.index(album.events[0])] = -np.inf
        for photo in np.setdiff1d(true_rankings(album, config.eval)[0, :k], relevant):
            pairs[tuple(sorted((album.events[0], model.events[log_beta[photo].argmax()])))] += 1
    return pairs


def labelled_pairs(albums: Iterable[Album]) -> Counter[Pair]:
    return Counter(tuple(sorted(album.events)) for album in albums if len(album.events) == 2)


def pair_rows(pairs: Counter[Pair], unit: str) -> list[dict[str, Any]]:
    """The commonest first."""
    return [
        {"events": list(pair), unit: pairs[pair]}
        for pair in sorted(pairs, key=lambda pair: (-pairs[pair], pair))
    ]
