"""The stateless sampler: (seed, step) gives each sample's photos, its partner's, and its dropout.

Nothing depends on the number of ranks or on earlier draws, so a checkpoint needs only the step.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ccl.albums.config import AlbumTrainConfig
from ccl.albums.records import Album
from ccl.data.sampler import mix, shuffled

PADDING = -1


class Draw(NamedTuple):
    """B samples. A photo is known by its row among all training photos, album after album."""

    rows: np.ndarray  # [B, T], in time order, and then PADDING
    partner_rows: np.ndarray  # [B, T], of an album that shares no event; all PADDING if there is none
    noise: np.ndarray  # [B, n], uniform in [0, 1)


def uniform(keys: np.ndarray, stream: int, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each key, exact in float32. Streams are independent."""
    bits = mix(mix(keys + np.uint64(stream))[:, None] + np.arange(count, dtype=np.uint64))
    return (bits >> np.uint64(40)).astype(np.float32) / 2**24


class AlbumSampler:
    def __init__(
        self, albums: Sequence[Album], config: AlbumTrainConfig, seed: int, batch: int, noise: int
    ) -> None:
        self.config, self.seed, self.batch, self.noise = config, seed, batch, noise
        self.lengths = np.array([len(album.photos) for album in albums])
        self.starts = self.lengths.cumsum() - self.lengths
        self.size = min(config.subset_size, int(self.lengths.max()))
        self.samples = max(len(albums) * config.subsets, batch)  # of an epoch; a few albums fill one batch
        labels = [frozenset(album.events) for album in albums]
        strangers = {own: np.flatnonzero([own.isdisjoint(other) for other in labels]) for own in set(labels)}
        self.partners = [strangers[own] for own in labels]

    @property
    def steps_per_epoch(self) -> int:
        """The samples left over differ each epoch, and are dropped."""
        return self.samples // self.batch

    def draws(self, steps: range, rank: int = 0, ranks: int = 1) -> Iterator[Draw]:
        """This rank's share of each micro-step of `steps`, which count from 0."""
        for step in steps:
            epoch, position = divmod(step, self.steps_per_epoch)
            samples = shuffled(self.seed, epoch, self.samples)[position * self.batch :][: self.batch]
            keys = mix(
                mix(np.array([self.seed << 32 | step], np.uint64))
                - np.arange(1, self.batch + 1, dtype=np.uint64)
            )
            for own in np.arange(self.batch).reshape(self.config.accumulation, ranks, -1)[:, rank]:
                yield self._draw(samples[own] % len(self.lengths), keys[own])

    def _draw(self, albums: np.ndarray, keys: np.ndarray) -> Draw:
        choices = zip((self.partners[album] for album in albums), mix(keys).tolist(), strict=True)
        partners = np.array([among[bits % len(among)] if len(among) else PADDING for among, bits in choices])
        partner_rows = np.where(partners[:, None] == PADDING, PADDING, self._subsets(partners, keys, 2))
        return Draw(self._subsets(albums, keys, 1), partner_rows, uniform(keys, 3, self.noise))

    def _subsets(self, albums: np.ndarray, keys: np.ndarray, stream: int) -> np.ndarray:
        """The photos with the smallest random numbers: a uniform choice without replacement."""
        lengths = self.lengths[albums, None]
        numbers = uniform(keys, stream, max(self.size, lengths.max()))
        numbers[np.arange(numbers.shape[1]) >= lengths] = 1
        chosen = np.sort(numbers.argsort(1, kind="stable")[:, : self.size])
        return np.where(chosen < lengths, self.starts[albums, None] + chosen, PADDING)
