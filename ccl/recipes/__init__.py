"""From a recipe and dotted overrides to checked settings: a `Config`, or the `kind` that is asked for."""

import difflib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from ccl.config import Config, Section
from ccl.errors import UserError
from ccl.files import read_text

FOLDER = Path(__file__).parent
RECORD = "run"  # the part of a run's config.yaml that describes the run and sets nothing
ALBUM_FOLDERS = ("albums/", "cufed/", "pec/")
ALBUM_MARK = "task"  # a key that only the albums' settings have

Kind = TypeVar("Kind", bound=Section)


def recipe_names(kind: type[Section] = Config) -> list[str]:
    return [name for name in _built_in() if name.startswith(ALBUM_FOLDERS) == (kind is not Config)]


def is_for_albums(recipe: str | Path) -> bool:
    return ALBUM_MARK in _read(str(recipe), Path(), (), Config)


@overload
def load_recipe(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> Config: ...
@overload
def load_recipe(
    recipe: str | Path, overrides: Mapping[str, Any] | None = None, *, kind: type[Kind]
) -> Kind: ...
def load_recipe(recipe: str | Path, overrides: Mapping[str, Any] | None = None, *, kind: Any = Config) -> Any:
    """The settings of a built-in recipe or YAML file, with overrides such as `{"train.epochs": 2}`."""
    values = _read(str(recipe), Path(), (), kind)
    if kind is Config and ALBUM_MARK in values:
        raise UserError(f"--recipe: {recipe} is for albums: use it with `ccl albums`")
    if kind is not Config and recipe in recipe_names():
        raise UserError(f"--recipe: {recipe} is for images: give one of {', '.join(recipe_names(kind))}")
    overrides = dict(overrides or {})
    origins = {key: f"{path}: {key}" for key, (_, path) in values.items() if key not in overrides}
    return load_settings({key: value for key, (value, _) in values.items()} | overrides, origins, kind=kind)


def override(config: Kind, overrides: Mapping[str, Any]) -> Kind:
    return load_settings(flatten(config.model_dump()) | dict(overrides), kind=type(config))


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


@functools.cache
def _built_in() -> list[str]:
    return sorted(path.relative_to(FOLDER).with_suffix("").as_posix() for path in FOLDER.rglob("*.yaml"))


def _read(
    recipe: str, folder: Path, seen: tuple[Path, ...], kind: type[Section]
) -> dict[str, tuple[Any, Path]]:
    """Each dotted key of a recipe and of those that it extends, with its value and the file that set it."""
    path = FOLDER / f"{recipe}.yaml" if recipe in _built_in() else folder / recipe
    if not path.is_file():
        raise UserError(
            f"unknown recipe {recipe!r}: give a YAML file or one of {', '.join(recipe_names(kind))}"
        )
    if path.resolve() in seen:
        raise UserError(f"{path} extends itself")
    tree = read_yaml(path)
    tree.pop(RECORD, None)
    parent = tree.pop("extends", None)
    inherited = _read(str(parent), path.parent, (*seen, path.resolve()), kind) if parent else {}
    return inherited | {key: (value, path) for key, value in flatten(tree).items()}


@overload
def load_settings(values: dict[str, Any], origins: dict[str, str] | None = None) -> Config: ...
@overload
def load_settings(
    values: dict[str, Any], origins: dict[str, str] | None = None, *, kind: type[Kind]
) -> Kind: ...
def load_settings(
    values: dict[str, Any], origins: dict[str, str] | None = None, *, kind: Any = Config
) -> Any:
    """Check dotted settings. `origins` says where a key was set, for messages; otherwise it was a flag."""
    origins = origins or {}
    known = list(setting_fields(kind))
    tree: dict[str, Any] = {}
    for key, value in values.items():
        if key not in known:
            raise UserError(f"{origins.get(key, f'--{key}')} is not a setting{suggest(key, known)}")
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        key, reason = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if key in known:
            reason = f"{origins.get(key, f'--{key}')} {reason.removeprefix('Input ')}, not {first['input']!r}"
        raise UserError(reason) from None
