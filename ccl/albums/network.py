"""The album networks: an encoder, attention over an album's photos, and a classifier of what it pools."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccl.albums.config import AlbumModelConfig, Head

SMALLEST_REST = 1e-6  # of 1 - m, which is 0 in an album of one photo


class Output(NamedTuple):
    """For B albums padded to T photos. K is the number of events in DistAS, and 1 otherwise."""

    logits: Tensor  # [B, E]
    log_attention: Tensor  # log α, [B, T, K]: each column is a softmax over the album's photos
    weights: Tensor  # [B, T], with which the photos are pooled: α, or DistAS's r

    def importance(self, head: Head) -> Tensor:
        """What photos are ranked by, [B, T]. `max` orders them as r does, without its false ties."""
        if head == "max" or self.log_attention.shape[2] == 1:
            return self.log_attention.amax(2)
        return self.log_attention.take_along_dim(self.logits.argmax(1)[:, None, None], 2)[..., 0]


def log_softmax_over_photos(scores: Tensor, mask: Tensor) -> Tensor:
    """[B, T, K] and [B, T]. Padding gets the lowest finite value, so an album with no photo gives no NaN."""
    return scores.masked_fill(~mask[..., None], torch.finfo(scores.dtype).min).log_softmax(1)


class BiGRU(nn.Module):
    """Two GRUs, of which the second reads each album from its own last photo.

    So both meet the padding last, and it reaches no photo's state. Packed sequences would do the same, but wait
    for the GPU and are slow on the CPU.
    """

    def __init__(self, width: int, state: int) -> None:
        super().__init__()
        self.onward, self.reverse = (nn.GRU(width, state, batch_first=True) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        position = torch.arange(x.shape[1], device=x.device)
        mirror = torch.where(mask, mask.sum(1, keepdim=True) - 1 - position, position)[..., None]

        def mirrored(rows: Tensor) -> Tensor:
            return rows.gather(1, mirror.expand_as(rows))

        return torch.cat([self.onward(x)[0], mirrored(self.reverse(mirrored(x))[0])], 2)


class AlbumNetwork(nn.Module):
    """`precision` is the autocast type of the GRU and the keys. Softmaxes and pooling keep the weights' type."""

    mean: Tensor
    scale: Tensor

    def __init__(self, config: AlbumModelConfig, width: int, events: int) -> None:
        super().__init__()
        self.config, self.precision = config, torch.float32
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.encoder = BiGRU(width, config.state_size) if config.encoder == "rnn" else None
        encoded, hidden = 2 * config.state_size if self.encoder else width, config.hidden_size
        if config.attention != "mean":
            self.key = nn.Linear(2 * encoded, config.query_size)
            self.queries = nn.Linear(
                config.query_size, events if config.attention == "distas" else 1, bias=False
            )
        self.hidden = nn.ModuleList([nn.Linear(encoded, hidden), nn.Linear(hidden, hidden)])
        self.classifier = nn.Linear(hidden, events)
        self.noise_sizes = [width, hidden, hidden]

    def standardise(self, photos: Tensor) -> None:
        spread, mean = torch.std_mean(photos, 0, correction=0)
        self.mean.copy_(mean)
        # A feature that is nearly constant in training must not be blown up in other photos.
        self.scale.copy_(1 / spread.clamp_min(0.01 * spread.mean()).clamp_min(1e-12))

    def forward(self, x: Tensor, mask: Tensor, noise: Tensor | None = None) -> Output:
        """`x` is [B, T, d], and `mask` [B, T] is true for each album's photos, which come before its padding.

        Dropout happens where `noise` is given: uniform numbers, [B, sum(noise_sizes)]. They come from the
        sampler, so that a run is the same on any number of ranks and after a resume.
        """
        config, dtype = self.config, self.classifier.weight.dtype
        keep = [x.new_ones(1, 1)] * 3
        if noise is not None:
            rates = config.feature_dropout, config.dropout, config.dropout
            keep = [
                (part >= p).to(dtype) / (1 - p)
                for part, p in zip(noise.split(self.noise_sizes, 1), rates, strict=True)
            ]
        x = torch.where(mask[..., None], x - self.mean, 0) * (self.scale * keep[0])[:, None]
        uniform = mask.to(dtype) / mask.sum(1, keepdim=True)

        with (
            torch.autocast(x.device.type, self.precision)
            if self.precision != torch.float32
            else nullcontext()
        ):
            h = self.encoder(x, mask) if self.encoder else x
            keys = None if config.attention == "mean" else self._keys(h, uniform)
        scores = x.new_zeros(*mask.shape, 1) if keys is None else self.queries(keys.to(dtype))
        log_attention = log_softmax_over_photos(scores, mask)
        weights = self._weights(log_attention, mask)

        z = _pool(weights, h.to(dtype))
        for layer, kept in zip(self.hidden, keep[1:], strict=True):
            z = layer(z).relu() * kept
        return Output(self.classifier(z), log_attention, weights)

    def _keys(self, h: Tensor, uniform: Tensor) -> Tensor:
        """u_i = tanh(W [h_i ; mean_j h_j] + b), with the mean's half computed once for each album."""
        own, shared = self.key.weight.chunk(2, 1)
        return (F.linear(h, own) + F.linear(_pool(uniform, h), shared, self.key.bias)[:, None]).tanh()

    def _weights(self, log_attention: Tensor, mask: Tensor) -> Tensor:
        """α, or the debiased r = softmax_i(R_i), with m_i = max_k α_ik and R_i = m_i / (1 - m_i)."""
        log_m = log_attention.amax(2, keepdim=True)
        relevance = log_m.exp()
        if self.config.attention != "distas":
            return relevance[..., 0]
        if self.config.relevance == "odds":
            relevance = relevance / (-log_m.expm1()).clamp_min(SMALLEST_REST)
        return log_softmax_over_photos(relevance, mask).exp()[..., 0]


def _pool(weights: Tensor, h: Tensor) -> Tensor:
    return (weights[:, None] @ h)[:, 0]
