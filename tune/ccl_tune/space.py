"""What to search: each setting's list or range, checked, and sorted into the stage that it needs."""

import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ccl.albums.config import AlbumConfig
from ccl.errors import UserError
from ccl.recipes import flatten, load_settings, read_yaml, setting_fields, suggest
from ccl_tune.subjects import IMAGES, AnyConfig, subject_of

Settings = dict[str, Any]  # by dotted name

NOT_SEARCHED = {
    "eval.threshold": "every trial finds its best threshold on the validation curve",
    "eval.holdout": "trials must share their validation data",
    "eval.cut": "trials must share their metric",
    "eval.tie_noise": "trials must share their metric",
}
NEEDS_ATTENTION = {  # the album models on which a setting has an effect
    **dict.fromkeys(("loss.sharpness", "loss.mu_as"), ("scalar_as", "distas")),
    **dict.fromkeys(("loss.delta", "loss.delta_quantile", "loss.mu_sim", "loss.joint"), ("distas",)),
}
MOST_CHECKED = 2000  # combinations that are checked before the search starts
FORMS = "a list, such as [0.1, 0.2], or a range, such as {low: 0.01, high: 1, log: true}"


class Range(NamedTuple):
    """Both ends count. They are integers for an integer setting."""

    low: float
    high: float
    log: bool = False


Space = dict[str, list[Any] | Range]


def needs_training(setting: str) -> bool:
    return not setting.startswith(
        ("adapt.", "eval.combination", "eval.map_source", "eval.guide", "eval.flip")
    )


def read_space(config: AnyConfig, file: Path | None, flags: Mapping[str, str], adapt: str | None) -> Space:
    """The space of a YAML file and of flags such as `{"alpha": "[0, 0.1]"}`, which take precedence."""
    subject, tree = subject_of(config), read_yaml(file) if file else {}
    given = {key: (value, f"{file}: {key}") for key, value in _entries(tree, config)}
    given |= {
        subject.paper_settings[name]: (_parse(text, f"--{name}"), f"--{name}") for name, text in flags.items()
    }
    if not given and file:
        raise UserError(f"{file} names no setting to search: give one {FORMS}")
    if not given:
        given = {
            key: (values, key)
            for key, values in subject.default_space.items()
            if not _idle(key, config, adapt)
        }
    if not given:
        raise UserError("this model has none of the paper's settings to search: name others in --space")
    origins = {key: origin for key, (_, origin) in given.items()}
    for key, origin in origins.items():
        _check_searchable(key, origin, config)
        if "model.attention" not in given and (cause := _idle(key, config, adapt)):
            raise UserError(f"{origin} has no effect with {cause}: leave it out")
    space = {key: _values(value, origin) for key, (value, origin) in sorted(given.items())}

    # Other settings take their first searched value, as the recipe's may not fit, such as its backbone.
    start = flatten(config.model_dump()) | {key: ends(values)[0] for key, values in space.items()}

    def typed(key: str, value: Any) -> Any:
        checked = flatten(load_settings(start | {key: value}, origins, kind=type(config)).model_dump())[key]
        if isinstance(value, bool) and not isinstance(checked, bool):
            raise UserError(f"{origins[key]} should be a number, not {str(value).lower()}")
        return checked

    for key, values in space.items():
        checked = list(dict.fromkeys(typed(key, value) for value in ends(values)))
        space[key] = _range(checked, values.log, origins[key]) if isinstance(values, Range) else checked
    return space


def ends(values: list[Any] | Range) -> list[Any]:
    return [values.low, values.high] if isinstance(values, Range) else values


def corners(space: Space) -> Iterator[Settings]:
    """Every combination of the lists' values and the ranges' ends. With lists alone, that is the grid."""
    return (dict(zip(space, point, strict=True)) for point in itertools.product(*map(ends, space.values())))


def has_range(space: Space) -> bool:
    return any(isinstance(values, Range) for values in space.values())


def count_points(space: Space, draws: int) -> int:
    return draws if has_range(space) else math.prod(map(len, space.values()))


def _entries(tree: Mapping[Any, Any], config: AnyConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Keys may be dotted, nested as in a recipe, or the paper's names."""
    for name, value in tree.items():
        key = subject_of(config).paper_settings.get(f"{prefix}{name}", f"{prefix}{name}")
        if isinstance(value, dict) and any(
            known.startswith(f"{key}.") for known in setting_fields(type(config))
        ):
            yield from _entries(value, config, f"{key}.")
        else:
            yield key, value


def _parse(text: str, flag: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = None
    if value is None:
        raise UserError(f"{flag} takes {FORMS}, not {text!r}")
    return value


def _idle(key: str, config: AnyConfig, adapt: str | None) -> str | None:
    """The flag under which a setting has no effect, if there is one."""
    if isinstance(config, AlbumConfig):
        attention = config.model.attention
        matters = attention in NEEDS_ATTENTION.get(key, (attention,))
        return None if matters else f"--model.attention {attention}"
    if (
        adapt == "ccl"
        or not key.startswith("adapt.")
        or (adapt and key not in IMAGES.paper_settings.values())
    ):
        return None
    return f"--adapt {adapt or 'none'}"


def _check_searchable(key: str, origin: str, config: AnyConfig) -> None:
    if key not in (known := list(setting_fields(type(config)))):
        raise UserError(
            f"{origin} is not a setting{suggest(key, [*known, *subject_of(config).paper_settings])}"
        )
    if key in NOT_SEARCHED:
        raise UserError(f"{origin} cannot be searched, as {NOT_SEARCHED[key]}: leave it out")


def _values(value: Any, origin: str) -> list[Any] | Range:
    if isinstance(value, dict):
        if value.keys() - {"log"} == {"low", "high"} and isinstance(value.get("log", False), bool):
            return Range(**value)
    elif value != []:
        return value if isinstance(value, list) else [value]
    raise UserError(f"{origin} takes {FORMS}, not {value!r}")


def _range(bounds: list[Any], log: bool, origin: str) -> Range:
    if any(type(bound) not in (int, float) for bound in bounds):
        raise UserError(f"{origin}: a range runs between two numbers; give other values as a list")
    if bounds[0] >= bounds[-1]:
        raise UserError(f"{origin}: low must be less than high")
    if log and bounds[0] <= 0:
        raise UserError(f"{origin}: a range with `log: true` must begin above 0")
    return Range(bounds[0], bounds[1], log)
