"""Before a training starts: what is refused, what the user is told, and the new model."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from ccl.albums.config import AlbumConfig
from ccl.albums.data import Splits, assign_roles
from ccl.albums.network import AlbumNetwork
from ccl.albums.records import Collection
from ccl.albums.saved import AlbumModel
from ccl.albums.scoring import require_known_events
from ccl.albums.step import AlbumStep, Photos
from ccl.console import say
from ccl.errors import UserError
from ccl.models.network import autocast_type
from ccl.results import plain
from ccl.world import World
from ccl_kernels import resolve_backend

STEEPEST = 40  # λ times the scores' range, which is 12 in the paper


def check_trainable(collection: Collection, config: AlbumConfig, needs_validation: bool = False) -> None:
    """What can be refused before any photo is opened."""
    data, splits = collection.root, assign_roles(collection.albums, config.eval.holdout)
    events = sorted({album.events[0] for album in splits.train})
    if len(events) < 2:
        raise UserError(
            f"--data: {data} has training albums of {len(events)} event(s), and needs two or more"
        )
    if not splits.test:
        raise UserError(f"--data: {data} has no album to test on: some event needs two albums or more")
    if needs_validation and not splits.val:
        raise UserError(f"--data: {data} has no validation albums: add albums, or set --eval.holdout above 0")
    require_known_events(splits.val + splits.test, events)
    if config.model.attention == "scalar_as" and not any(album.scores for album in splits.train):
        raise UserError(
            f"ScalarAS learns from importance scores, and no training album in {data} has any: "
            "add a scores.csv, or choose DistAS or Att"
        )


def describe_paths(config: AlbumConfig, device: torch.device) -> dict[str, str]:
    try:
        losses = resolve_backend(config.loss.backend, device)
    except ValueError as error:
        raise UserError(f"--loss.backend: {error}") from error
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    precision = str(autocast_type(config.train.precision, device)).removeprefix("torch.")
    return {"device": name, "losses": losses, "precision": precision}


def describe_data(collection: Collection, splits: Splits) -> str:
    sizes = ", ".join(f"{len(albums):,} {name}" for name, albums in splits._asdict().items())
    unused = len(collection.albums) - sum(map(len, splits))
    scored = sum(bool(album.scores) for album in collection.albums)
    orders = plain(dict(Counter(album.order for album in collection.albums)))
    return (
        f"Albums: {sizes}{f', {unused:,} in no list' * bool(unused)}; {scored:,} with scores; "
        f"{collection.width} features; order: {orders}"
    )


def new_model(
    config: AlbumConfig, collection: Collection, splits: Splits, world: World
) -> tuple[AlbumModel, AlbumStep, dict[str, Any]]:
    """Also δ and the share of cosines above it, where L_sim is used."""
    torch.manual_seed(config.seed)
    events = sorted({album.events[0] for album in splits.train})
    network, photos = AlbumNetwork(config.model, collection.width, len(events)), Photos(splits.train, events)
    network.precision = autocast_type(config.train.precision, world.device)
    if config.model.standardise:
        network.standardise(photos.features)
    delta, facts = config.loss.delta, {}
    if config.mu_sim and len(cosines := photos.foreign_cosines()):
        if config.loss.delta_quantile is not None:
            delta = float(np.quantile(cosines.numpy(), config.loss.delta_quantile))
        facts = {"delta": delta, "above_delta": 100 * (cosines > delta).double().mean().item()}
        say(
            f"{facts['above_delta']:.3g}% of the cosines between photos of different events exceed δ = {delta:.3g}."
        )
        if not facts["above_delta"]:
            say("Warning: so L_sim only repels. Lower --loss.delta, or pass --loss.delta_quantile 0.9995.")
    if supervised := bool(config.mu_as and photos.scored.any()):
        span = float(np.ptp(photos.scores[photos.scored].numpy()))
        if config.loss.sharpness * span > STEEPEST:
            say(
                f"Warning: the scores span {span:g}, and the paper's 4. Try --loss.sharpness {12 / span:.2g}."
            )
    if not splits.val:
        say("Warning: there are no validation albums, so the last epoch is kept.")
    model = AlbumModel(network, config, events, collection.backbone, supervised=supervised)
    return model, AlbumStep(network, photos, config, delta, world), facts
