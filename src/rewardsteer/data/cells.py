"""Reads the values in a record's cells, which a spreadsheet saves as text."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rewardsteer.core.conversation import check_text
from rewardsteer.data.readers import Source, column_key, is_blank
from rewardsteer.errors import InputError

T = TypeVar("T")

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_PERHAPS_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Cells(dict[str, Any]):
    """A record's values by `column_key`. `columns` has them under the names that the file used."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        super().__init__({column_key(name): value for name, value in columns.items()})
        self.columns = columns

    def first(self, *names: str) -> Any:
        """The value of the first of these columns that is filled in."""
        for name in names:
            if not is_blank(self.get(name)):
                return self[name]
        raise InputError(f"It needs {' or '.join(names)}, and has {', '.join(self) or 'nothing'}.")

    def text(self, *names: str) -> str:
        """Like `first`, for a value that must be text."""
        return check_text(names[0], self.first(*names))


def read_items(source: Source, read: Callable[[Cells], T]) -> list[T]:
    """What `read` makes of each record. The first bad record is an error that names its line."""
    items = []
    for line, columns, problem in source.records():
        try:
            if problem:
                raise InputError(problem)
            items.append(read(Cells(columns)))
        except InputError as error:
            raise InputError(f"{source.path}, line {line}: {error}") from None
    if not items:
        raise InputError(f"{source.path} has no rows: check that it is the right file.")
    return items


def structured(value: object) -> object:
    """The list or object that a cell holds as JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{value[:60]!r} is not JSON: use double quotes, or a plain list such as a, b.") from None
    return value


def as_number(value: object) -> object:
    """The number that a cell spells, as in 0.7, 0,7 or 7E-01. Any other value stays as it is, to be refused later."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        return float(value.replace(",", "."))
    return value


def as_whole_number(value: object) -> object:
    """Like `as_number`, for a count, which data frames save as 40.0. "1.000" stays text: it may be a thousand."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d{1,30}", value.strip()):
        return int(value)  # A float would round a long seed.
    if isinstance(value, str) and _PERHAPS_THOUSANDS.fullmatch(value.strip()):
        return value
    number = as_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number
