"""A search on albums. Every setting needs a training, so a model's one trial only scores it on validation."""

from pathlib import Path
from typing import Any

from ccl.albums.commands import evaluate, score_split
from ccl.albums.config import AlbumConfig
from ccl.albums.data import assign_roles, fingerprint, with_features
from ccl.albums.layouts import read_albums
from ccl.albums.preparation import check_trainable
from ccl.albums.saved import load_album_model
from ccl.console import say
from ccl.errors import UserError
from ccl.models.saved import FILE_NAME
from ccl.recipes import override
from ccl.world import World, local_device
from ccl_tune.jobs import Job
from ccl_tune.plan import Images
from ccl_tune.space import Space
from ccl_tune.subjects import ALBUMS


def prepare_validation(
    config: AlbumConfig, space: Space, data: Path, objective: str | None
) -> tuple[AlbumConfig, Images, str]:
    """The trials' shared settings, their albums and the objective. Photos' features are extracted here, once."""
    listed = read_albums(data)
    check_trainable(listed, config, needs_validation=True)
    scored = any(album.scores for album in assign_roles(listed.albums, config.eval.holdout).val)
    ranks = scored and "mean" not in space.get("model.attention", [config.model.attention])
    objective = objective or ("mean_precision" if ranks else "accuracy")
    if objective == "mean_precision" and not ranks:
        cause = "mean pooling ranks no photos" if scored else f"{data} has no scores to validate on"
        raise UserError(f"--objective mean_precision: {cause}; pass --objective accuracy")
    if objective == "accuracy" and config.eval.select == "auto":
        config = override(config, {"eval.select": "accuracy"})
    if config.mu_as and "model.attention" not in space:  # so that the results give a number
        config = override(config, {"loss.mu_as": config.mu_as})
    if "loss.delta" in space and config.loss.delta_quantile is not None:
        say(f"loss.delta_quantile {config.loss.delta_quantile} is set aside: δ is searched.")
        config = override(config, {"loss.delta_quantile": None})
    albums = with_features(listed, config.features, World(local_device())).albums
    splits = assign_roles(albums, config.eval.holdout)
    return config, Images("".join(map(fingerprint, splits)), len(splits.val)), objective


def score(job: Job) -> dict[str, Any]:
    """What `ccl albums evaluate --split val` gives."""
    model = load_album_model(job.run)
    results = score_split(model, read_albums(job.data), "val", World(local_device())).results(model.head)
    return {key: results[key] for key in ALBUMS.objectives if key in results}


def test_winner(job: Job) -> dict[str, Any]:
    load_album_model(job.run).save(job.out / FILE_NAME)
    return evaluate([job.out], job.data, job.out / "test")
