"""What the engine trains: the network, the counterfactual table and the losses, as the paper writes them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccl.albums.config import AlbumConfig
from ccl.albums.network import AlbumNetwork, log_softmax_over_photos
from ccl.albums.records import Album
from ccl.albums.sampler import PADDING
from ccl.errors import UserError
from ccl.world import World
from ccl_kernels import similarity_loss

MOST_ENTRIES = 2**28  # of the table, which takes 20 bytes for each while it trains
INITIAL_SPREAD = 0.01  # of rows with no score, since all-zero is a stationary point of L_sim
COMPARED_PHOTOS = 2000  # from which δ's quantile and the share above it are estimated


class Photos(nn.Module):
    """Every training photo's features, event and score, on the device. They are no part of a checkpoint."""

    features: Tensor  # [N, d]
    labels: Tensor  # [N]
    scores: Tensor  # [N], 0 where there is none
    scored: Tensor  # [N]

    def __init__(self, albums: Sequence[Album], events: list[str]) -> None:
        super().__init__()
        scores = np.concatenate([album.score_array() for album in albums])
        labels = [events.index(album.events[0]) for album in albums]
        columns = {
            "features": np.concatenate([album.features for album in albums]),
            "labels": np.repeat(labels, [len(album.photos) for album in albums]),
            "scores": np.nan_to_num(scores).astype(np.float32),
            "scored": ~np.isnan(scores),
        }
        for name, values in columns.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def foreign_cosines(self) -> Tensor:
        """Between evenly spaced photos of different events."""
        chosen = slice(None, None, -(-len(self.labels) // COMPARED_PHOTOS))
        units, labels = F.normalize(self.features[chosen].double()), self.labels[chosen]
        return (units @ units.T)[labels[:, None] < labels]


class AlbumStep(nn.Module):
    """One rank's draw in; the loss terms of the global batch out."""

    def __init__(
        self, network: AlbumNetwork, photos: Photos, config: AlbumConfig, delta: float, world: World
    ) -> None:
        super().__init__()
        self.network, self.photos, self.config, self.delta, self.world = network, photos, config, delta, world
        self.table: nn.Parameter | None = None
        if config.model.attention == "distas":
            count, events = len(photos.labels), network.classifier.out_features
            if count * events > MOST_ENTRIES:
                raise UserError(
                    f"--data: {count:,} training photos x {events:,} events exceed DistAS's limit of {MOST_ENTRIES:,}"
                )
            self.table = nn.Parameter(INITIAL_SPREAD * torch.randn(count, events) * ~photos.scored[:, None])

    def forward(self, rows: Tensor, partner_rows: Tensor, noise: Tensor | None) -> dict[str, Tensor]:
        """L = μ_cls L_cls + μ_AS L_AS + μ_sim L_sim, each a mean over the samples."""
        config, mask = self.config, rows != PADDING
        x = self.photos.features[rows]
        output = self.network(x, mask, noise)
        terms = {"classification": F.cross_entropy(output.logits, self.photos.labels[rows[:, 0]])}
        if config.mu_as or config.mu_sim:
            beta = self._beta(rows)
        if config.mu_as:
            target = beta if config.loss.joint else beta.detach()
            log_attention = output.log_attention.masked_fill(~mask[..., None], 0)
            terms["attention"] = -(target * log_attention).sum((1, 2)).mean()
        if config.mu_sim:
            other = self.photos.features[partner_rows]
            terms["similarity"] = similarity_loss(
                x, other, beta, self._beta(partner_rows), self.delta, mask, partner_rows != PADDING,
                backend=config.loss.backend,
            )  # fmt: skip
        weights = {
            "classification": config.loss.mu_cls,
            "attention": config.mu_as,
            "similarity": config.mu_sim,
        }
        loss = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
        means = self.world.concatenate(torch.stack([loss, *terms.values()])[None]).mean(0)
        return dict(zip(("loss", *terms), means, strict=True))

    def supervision(self, rows: Tensor) -> Tensor:
        """S*, [..., E]: the table, with the human score in its place wherever there is one."""
        assert self.table is not None
        photos, rows = self.photos, rows.clamp_min(0)
        events = torch.arange(self.table.shape[1], device=rows.device)
        observed = photos.scored[rows][..., None] & (photos.labels[rows][..., None] == events)
        return torch.where(observed, photos.scores[rows][..., None], F.embedding(rows, self.table))

    def parameter_groups(self) -> list[tuple[float, list[nn.Parameter]]]:
        """Factors on the learning rate. The table is frozen where no loss reaches it."""
        config, groups = self.config, [(1.0, list(self.network.parameters()))]
        if self.table is not None:
            learnt = config.mu_sim or (config.mu_as and config.loss.joint)
            groups.append((config.train.table_lr_scale if learnt else 0.0, [self.table]))
        return groups

    def _beta(self, rows: Tensor) -> Tensor:
        """softmax_i(λ S), [B, T, K]. For ScalarAS it is 0 throughout an album with no scores."""
        scalar = self.table is None
        scores = self.photos.scores[rows][..., None] if scalar else self.supervision(rows)
        beta = log_softmax_over_photos(self.config.loss.sharpness * scores, rows != PADDING).exp()
        return beta * self.photos.scored[rows][..., None] if scalar else beta
