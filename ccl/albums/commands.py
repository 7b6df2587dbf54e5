"""`ccl albums features`, `evaluate` and `generate`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ccl.albums.config import AlbumConfig
from ccl.albums.data import assign_roles, with_features
from ccl.albums.generated import EVENTS, write_albums
from ccl.albums.layouts import extracted, read_albums
from ccl.albums.records import Collection
from ccl.albums.saved import AlbumModel, load_album_model
from ccl.albums.scoring import Scored, over_runs, require_known_events
from ccl.errors import UserError
from ccl.files import make_result_folder, refuse_inside
from ccl.recipes import load_settings
from ccl.report.albums import write_evaluation
from ccl.results import publish
from ccl.world import World, join_world

Results = dict[str, Any]
Split = Literal["val", "test", "all"]


def features(data: Path, out: Path, overrides: Mapping[str, Any] | None = None) -> Results:
    config = load_settings(dict(overrides or {}), kind=AlbumConfig).features
    refuse_inside(out, data)
    with join_world() as world:
        collection = read_albums(data)
        if collection.albums[0].stored:
            raise UserError(f"--data: {data} holds features already: pass it to `ccl albums train`")
        world.on_first(lambda: extracted.claim(out))
        collection = with_features(collection, config, world)
        world.on_first(lambda: extracted.write(collection, out))
    albums = collection.albums
    results = {"layout": collection.layout, "backbone": collection.backbone, "width": collection.width}
    results |= {"events": len({album.events[0] for album in albums}), "albums": len(albums)}
    results |= {"photos": sum(len(album.photos) for album in albums)}
    results |= {"scored_albums": sum(bool(album.scores) for album in albums)}
    return publish(results | {"order": dict(Counter(album.order for album in albums))}, out)


def evaluate(
    model: Sequence[str | Path],
    data: Path,
    out: Path,
    split: Split = "test",
    overrides: Mapping[str, Any] | None = None,
) -> Results:
    """Of several models, such as one recipe's seeds, each metric is the mean, and `spread` has the rest."""
    with join_world() as world:
        models = [load_album_model(name, overrides) for name in model]
        listed = read_albums(data)
        passes = [score_split(each, listed, split, world) for each in models]
        if len({tuple(album.name for album in scored.albums) for scored in passes}) > 1:
            raise UserError("--model: these models hold out different validation albums: pass --eval.holdout")
        runs = [scored.results(scored.model.head) for scored in passes]
        results = (runs[0] if len(runs) == 1 else over_runs(runs)) | {
            "split": split,
            "models": list(map(str, model)),
        }
        world.on_first(lambda: write_evaluation(make_result_folder(out, data), results, passes))
        return publish(results, out)


def score_split(model: AlbumModel, listed: Collection, split: Split, world: World) -> Scored:
    albums = (
        listed.albums
        if split == "all"
        else getattr(assign_roles(listed.albums, model.config.eval.holdout), split)
    )
    if not albums:
        raise UserError(f"--split {split}: {listed.root} has no such albums; `--split all` scores every one")
    require_known_events(albums, model.events)
    chosen = Collection(listed.root, listed.layout, albums, listed.backbone)
    model.network.to(world.device)
    return Scored(model, with_features(chosen, model.feature_settings(chosen), world).albums)


def generate(out: Path, overrides: Mapping[str, Any] | None = None) -> Results:
    albums = write_albums(out, load_settings(dict(overrides or {}), kind=AlbumConfig).seed)
    return publish({"events": len(EVENTS), "albums": albums}, out)
