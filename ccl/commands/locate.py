"""`ccl locate`: labels, boxes and overlays for files and folders, on any number of ranks."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ccl.console import progress
from ccl.data.images import find_images, open_upright
from ccl.errors import UserError
from ccl.files import atomic, make_folder, make_result_folder, write_json
from ccl.localizer import Localizer, Location, Unreadable
from ccl.models.lookup import load_model
from ccl.report import overlays as drawing
from ccl.results import publish
from ccl.world import cores_per_rank, join_world

OVERLAY_SIDE = 4096  # larger photos are drawn smaller
NAME_BYTES = 200  # of an output's name, which leaves room for a number and a suffix


def locate(
    model: str,
    inputs: Sequence[Path],
    out: Path,
    overlays: bool = True,
    heatmaps: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    with join_world() as world:
        photos = world.on_first(lambda: _output_names(inputs, out))
        localizer = Localizer(load_model(model, overrides), world.device)
        world.on_first(lambda: make_result_folder(out))

        def record(result: Location | Unreadable) -> dict[str, Any]:
            if isinstance(result, Unreadable):
                return {"file": result.file, "reason": result.reason}
            row = {
                key: getattr(result, key) for key in ("file", "label", "score", "box", "size", "class_index")
            }
            name = photos[row["file"]]
            if overlays:
                row["overlay"] = _save(_overlay(result), out, f"overlays/{name}.jpg", "JPEG")
            if heatmaps:
                grey = Image.fromarray((255 * result.heatmap).round().astype(np.uint8))
                row["heatmap"] = _save(grey, out, f"heatmaps/{name}.png", "PNG")
            return row | {"box": list(result.box), "size": list(result.size)}

        own = list(photos)[world.rank :: world.size]
        results = localizer.stream(own)
        rows: list[dict[str, Any]] = []
        with (
            ThreadPoolExecutor(min(cores_per_rank(), 16)) as pool,
            progress("Locating", len(photos)) as advance,
        ):
            while batch := list(itertools.islice(results, localizer.model.config.eval.batch_size)):
                rows += pool.map(record, batch)
                advance(len(batch) * world.size)
        by_file = {row["file"]: row for part in world.collect(rows) for row in part}
        if not world.first:
            return {}
        rows = [by_file[file] for file in photos]
        predictions = [row for row in rows if "box" in row]
        write_json(out / "coco.json", _coco(predictions, localizer.classes))
        threshold = localizer.model.threshold
        summary = {
            "images": len(predictions),
            "threshold": threshold.value,
            "threshold_source": threshold.source,
        }
        summary |= {"predictions": predictions, "problems": [row for row in rows if "reason" in row]}
        return publish(summary, out, columns=("file", "label", "score", "box", "reason"))


def _output_names(inputs: Sequence[Path], out: Path) -> dict[str, str]:
    """Each photo once, with a name for its outputs that no other photo has, whatever the letter case."""
    wanted: dict[str, Path] = {}
    for path in inputs:
        if path.is_dir():
            base = path.resolve()
            own = [out.resolve() / folder for folder in ("overlays", "heatmaps")]
            for name in find_images(path):
                if not any((base / name).is_relative_to(folder) for folder in own):
                    wanted.setdefault(
                        str(path / name), Path(name) if len(inputs) == 1 else Path(base.name, name)
                    )
        else:
            wanted.setdefault(str(path), Path(path.name))
    if not wanted:
        raise UserError(f"{inputs[0]} holds no images")
    if not any(Path(file).exists() for file in wanted):
        raise UserError(f"{next(iter(wanted))} does not exist")
    for file in wanted:
        if any(
            Path(file).absolute().is_relative_to(out.absolute() / folder)
            for folder in ("overlays", "heatmaps")
        ):
            raise UserError(f"--out: the results would overwrite {file}: choose another folder")
    names, taken, repeats = {}, set(), dict[str, int]()
    for file, path in wanted.items():
        name = stem = (
            path.parent / path.stem.encode(errors="ignore")[:NAME_BYTES].decode(errors="ignore")
        ).as_posix()
        while name.casefold() in taken:
            repeats[stem.casefold()] = repeats.get(stem.casefold(), 1) + 1
            name = f"{stem}-{repeats[stem.casefold()]}"
        taken.add(name.casefold())
        names[file] = name
    return names


def _overlay(location: Location) -> Image.Image:
    photo = drawing.shrunk(open_upright(Path(str(location.file))), OVERLAY_SIDE)
    box = np.array(location.box) * np.tile(np.divide(photo.size, location.size), 2) - (0, 0, 1, 1)
    return drawing.with_boxes(drawing.with_heatmap(photo, location.scores), [box], drawing.PREDICTED)


def _save(image: Image.Image, out: Path, name: str, kind: str) -> str:
    make_folder((out / name).parent)
    with atomic(out / name, sync=False) as partial:
        image.save(partial, kind, quality=90)
    return name


def _coco(predictions: list[dict[str, Any]], classes: list[str]) -> dict[str, Any]:
    images, annotations = [], []
    for number, row in enumerate(predictions, 1):
        x0, y0, x1, y1 = row["box"]
        images.append(
            {"id": number, "file_name": row["file"], "width": row["size"][0], "height": row["size"][1]}
        )
        annotations.append({
            "id": number, "image_id": number, "category_id": row["class_index"] + 1, "score": row["score"],
            "bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0,
        })  # fmt: skip
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    info = {"description": "Boxes and labels predicted by a model, with ccl"}
    return {"info": info, "images": images, "annotations": annotations, "categories": categories}
