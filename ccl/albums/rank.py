"""`ccl albums rank`: one album's event, and its photos from the most important down."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ccl.albums.data import with_features
from ccl.albums.extraction import unreadable_photos
from ccl.albums.metrics import ranking
from ccl.albums.records import Album, Collection, photo_album, stored_album
from ccl.albums.saved import AlbumModel, load_album_model
from ccl.console import say
from ccl.errors import UserError
from ccl.files import make_result_folder
from ccl.report.albums import write_ranking
from ccl.results import FORMAT_VERSION, plain, publish
from ccl.world import World, local_device


def rank(
    model: str | Path, album: Path, out: Path | None = None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Unreadable photos are listed under `problems`, and the others are ranked. Without `out`, JSON is printed."""
    trained, world = load_album_model(model, overrides), World(local_device())
    if not trained.ranks_photos:
        raise UserError(f"--model: {model} is the mean-pooling control, which cannot rank photos")
    if not album.exists():
        raise UserError(f"{album} does not exist")
    if not album.is_dir() and album.suffix.lower() != ".npy":
        raise UserError(f"{album} is no album: give a folder of photos, or a .npy file of their features")
    listed = (photo_album if album.is_dir() else stored_album)(album.resolve().name, [], album)
    collection = Collection(album, "folders", [listed])
    settings = trained.feature_settings(collection)
    bad = {} if listed.stored else unreadable_photos(listed)
    if len(bad) == len(listed.photos):
        raise UserError(
            f"{album} has no photo that can be read ({listed.photos[0]}: {bad[listed.photos[0]]})"
        )
    if out:
        make_result_folder(out)
    collection.albums = [replace(listed, photos=[photo for photo in listed.photos if photo not in bad])]
    [loaded] = with_features(collection, settings, world).albums
    trained.network.to(world.device)
    if not trained.supervised:
        say("Warning: this model learnt from no importance scores, so its order may not be a person's.")
    results = describe_album(trained, loaded)
    results["problems"] = [{"file": photo, "reason": reason} for photo, reason in bad.items()]
    if out is None:
        print(json.dumps(results | {"format_version": FORMAT_VERSION}, indent=2))
        say(f"Event: {plain(results['event'])}. With --out, this also writes a page.")
        return results
    write_ranking(out, results, loaded)
    publish(results, out, columns=("rank", "file", "importance", "reason"), hidden=("probabilities",))
    say(f"Page: {out / 'report.html'}")
    return results


def describe_album(model: AlbumModel, album: Album) -> dict[str, Any]:
    """An importance is a share of attention within the album: it orders photos, and is no calibrated score."""
    [output] = model.predict([album])
    chances = sorted(
        zip(model.events, output.logits[0].softmax(0).tolist(), strict=True), key=lambda pair: -pair[1]
    )
    importance, attention = output.importance(model.head)[0], output.log_attention[0].exp()
    photos = []
    for place, i in enumerate(ranking(importance.numpy()).tolist(), 1):
        photos.append(
            {"rank": place, "file": album.photos[i], "position": i, "importance": importance[i].exp().item()}
        )
        if model.has_heads:
            photos[-1]["by_event"] = dict(zip(model.events, attention[i].tolist(), strict=True))
    results = {
        "album": str(album.source),
        "event": chances[0][0],
        "score": chances[0][1],
        "order": album.order,
    }
    results |= {"supervised": model.supervised} | ({"head": model.head} if model.has_heads else {})
    return results | {"probabilities": dict(chances), "photos": photos}
