"""What to search: each setting's list or range, checked, and sorted into the stage that it needs."""

import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ccl.config import Config
from ccl.errors import UserError
from ccl.flags import PAPER_SETTINGS
from ccl.recipes import flatten, load_settings, read_yaml, setting_fields, suggest

Settings = dict[str, Any]  # by dotted name

DEFAULT_SPACE = {
    "loss.alpha": [1e-5, 1e-4, 1e-3, 0.012, 0.12],
    "adapt.beta": [0.1, 0.2, 0.5],
    "adapt.delta": [0.012, 0.12],
    "adapt.temperature": [15, 30],
}
NOT_SEARCHED = {
    "eval.threshold": "every trial finds its best threshold on the validation curve",
    "eval.holdout": "trials must share their validation images",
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
    return not setting.startswith(("adapt.", "eval.combination", "eval.map_source"))


def read_space(config: Config, file: Path | None, flags: Mapping[str, str], adapt: str | None) -> Space:
    """The space of a YAML file and of flags such as `{"alpha": "[0, 0.1]"}`, which take precedence."""
    given = {key: (value, f"{file}: {key}") for key, value in _entries(read_yaml(file))} if file else {}
    given |= {PAPER_SETTINGS[name]: (_parse(text, f"--{name}"), f"--{name}") for name, text in flags.items()}
    if not given and file:
        raise UserError(f"{file} names no setting to search: give one {FORMS}")
    if not given:
        given = {key: (values, key) for key, values in DEFAULT_SPACE.items() if _matters(key, adapt)}
    origins = {key: origin for key, (_, origin) in given.items()}
    for key, origin in origins.items():
        _check_searchable(key, origin, adapt)
    space = {key: _values(value, origin) for key, (value, origin) in sorted(given.items())}

    # Other settings take their first searched value, as the recipe's may not fit, such as its backbone.
    start = flatten(config.model_dump()) | {key: ends(values)[0] for key, values in space.items()}

    def typed(key: str, value: Any) -> Any:
        checked = flatten(load_settings(start | {key: value}, origins).model_dump())[key]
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


def _entries(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Keys may be dotted, nested as in a recipe, or the paper's names."""
    for name, value in tree.items():
        key = PAPER_SETTINGS.get(f"{prefix}{name}", f"{prefix}{name}")
        if isinstance(value, dict) and any(known.startswith(f"{key}.") for known in setting_fields()):
            yield from _entries(value, f"{key}.")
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


def _matters(key: str, adapt: str | None) -> bool:
    if adapt == "ccl" or not key.startswith("adapt."):
        return True
    return adapt is not None and key not in PAPER_SETTINGS.values()


def _check_searchable(key: str, origin: str, adapt: str | None) -> None:
    if key not in (known := list(setting_fields())):
        raise UserError(f"{origin} is not a setting{suggest(key, [*known, *PAPER_SETTINGS])}")
    if key in NOT_SEARCHED:
        raise UserError(f"{origin} cannot be searched, as {NOT_SEARCHED[key]}: leave it out")
    if not _matters(key, adapt):
        raise UserError(f"{origin} has no effect with --adapt {adapt or 'none'}: leave it out")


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
