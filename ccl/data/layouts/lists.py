"""Lists and tables as people save them: any line ending, blank lines, stray spaces, a title row."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ccl.data.samples import Box, Listing
from ccl.errors import UserError

Key = TypeVar("Key")
Value = TypeVar("Value")


class OtherFileError(UserError):
    """A file lacks the structure that was asked for, so it may be about something else."""


def lines(listing: Listing, path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, stripped, after its place (`file:line`)."""
    name = str(path)
    for number, line in enumerate(io.StringIO(listing.text(path)), 1):
        if line := line.strip():
            yield f"{name}:{number}", line


def table(
    listing: Listing, path: Path, headers: Sequence[Sequence[str]]
) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows below the first line that holds one of `headers`, by that header's column names.

    A column in `headers` lists its accepted spellings, as `name|other`. Case, spaces and `_` do not count.
    """
    text = listing.text(path)
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            header = next((row for row in rows if _columns(row, headers)), [])
            columns = _columns(header, headers)
            if columns is None:
                continue
            for row in rows:
                place, cells = f"{path}:{rows.line_num}", [cell.strip() for cell in row]
                if any(cells[len(header) :]):
                    raise UserError(
                        f"{place}: more cells than the header has: quote any that holds {delimiter!r}"
                    )
                if any(cells) and row != header:  # joined tables repeat their header
                    yield place, {name: cells[i] if i < len(cells) else "" for name, i in columns.items()}
        except csv.Error as error:
            raise UserError(f"{path}:{rows.line_num}: {error}") from error
        return
    expected = ",".join(column.split("|")[0] for column in headers[0])
    raise OtherFileError(f"{path} has no header row: it needs one such as {expected}")


def _columns(row: list[str], headers: Sequence[Sequence[str]]) -> dict[str, int] | None:
    cells = {re.sub(r"[\s_-]", "", cell).lower(): i for i, cell in reversed(list(enumerate(row)))}
    for header in headers:
        found = {}
        for column in header:
            spellings = column.split("|")
            if (match := next((s for s in spellings if s in cells), None)) is None:
                break
            found[spellings[0]] = cells[match]
        else:
            return found
    return None


def numbers(place: str, cells: Sequence[str | None], count: int) -> tuple[float, ...]:
    """Exactly `count` finite numbers. A decimal comma is read as a point, unless it could group thousands."""
    try:
        values = tuple(float(re.sub(r",(?!\d{3}$)", ".", str(cell).strip())) for cell in cells)
    except ValueError:
        values = ()
    if len(values) != count or not all(map(math.isfinite, values)):
        found = " ".join(map(str, cells))[:80]
        raise UserError(f"{place}: expected {count} plain number{'s' * (count > 1)}, found {found!r}")
    return values


def box(place: str, cells: Sequence[str | None], extents: bool = False) -> Box:
    """Corners, from four cells that hold corners or, with `extents`, x, y, width and height."""
    x, y, a, b = numbers(place, cells, 4)
    return (x, y, x + a, y + b) if extents else (x, y, a, b)


def frame(place: str, cells: Sequence[str | None]) -> tuple[float, float] | None:
    """A listed width and height. Annotation tools leave them blank or 0 where they do not know them."""
    width, height = numbers(place, cells, 2) if any(cells) else (0, 0)
    return (width, height) if min(width, height) > 0 else None


def one_each(rows: Iterable[tuple[str, Key, Value]]) -> dict[Key, Value]:
    """The value of each key, from rows of place, key and value. A row may be repeated, but not contradicted."""
    values: dict[Key, Value] = {}
    for place, key, value in rows:
        if values.setdefault(key, value) != value:
            raise UserError(f"{place}: {key} is listed twice, with different values")
    return values


def integer(place: str, cell: str) -> int:
    try:
        return int(cell)
    except ValueError:
        (value,) = numbers(place, [cell], 1)
    if not value.is_integer():
        raise UserError(f"{place}: expected a whole number, found {cell!r}")
    return int(value)


def posix(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")
