"""From a recipe and dotted overrides to a checked `Config`."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from ccl.config import Config, Section
from ccl.errors import UserError
from ccl.files import read_text

FOLDER = Path(__file__).parent
RECORD = "run"  # the part of a run's config.yaml that describes the run and sets nothing


def recipe_names() -> list[str]:
    return sorted(path.relative_to(FOLDER).with_suffix("").as_posix() for path in FOLDER.rglob("*.yaml"))


def load_recipe(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """The settings of a built-in recipe or YAML file, with overrides such as `{"train.epochs": 2}`."""
    values = _read(str(recipe), Path(), ())
    overrides = dict(overrides or {})
    origins = {key: f"{path}: {key}" for key, (_, path) in values.items() if key not in overrides}
    return load_settings({key: value for key, (value, _) in values.items()} | overrides, origins)


def override(config: Config, overrides: Mapping[str, Any]) -> Config:
    return load_settings(flatten(config.model_dump()) | dict(overrides))


def setting_fields(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Every setting by its dotted name."""
    fields: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            fields |= setting_fields(type(field.default), f"{prefix}{name}.")
        else:
            fields[prefix + name] = field
    return fields


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def suggest(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"; did you mean {close[0]}?" if close else ""


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings, such as `train: {{epochs: 10}}`")
    return tree


def _read(recipe: str, folder: Path, seen: tuple[Path, ...]) -> dict[str, tuple[Any, Path]]:
    """Each dotted key of a recipe and of those that it extends, with its value and the file that set it."""
    path = FOLDER / f"{recipe}.yaml" if recipe in recipe_names() else folder / recipe
    if not path.is_file():
        raise UserError(f"unknown recipe {recipe!r}: give a YAML file or one of {', '.join(recipe_names())}")
    if path.resolve() in seen:
        raise UserError(f"{path} extends itself")
    tree = read_yaml(path)
    tree.pop(RECORD, None)
    parent = tree.pop("extends", None)
    inherited = _read(str(parent), path.parent, (*seen, path.resolve())) if parent else {}
    return inherited | {key: (value, path) for key, value in flatten(tree).items()}


def load_settings(values: dict[str, Any], origins: dict[str, str] | None = None) -> Config:
    """Check dotted settings. `origins` says where a key was set, for messages; otherwise it was a flag."""
    origins = origins or {}
    known = list(setting_fields())
    tree: dict[str, Any] = {}
    for key, value in values.items():
        if key not in known:
            raise UserError(f"{origins.get(key, f'--{key}')} is not a setting{suggest(key, known)}")
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        key, reason = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if key in known:
            reason = f"{origins.get(key, f'--{key}')} {reason.removeprefix('Input ')}, not {first['input']!r}"
        raise UserError(reason) from None
