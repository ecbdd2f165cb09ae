"""Turns a record into a request, and a result into an output row."""

import json
import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import fields
from typing import Any

from rewardsteer.config.steer_spec import KEYS, Defaults, SteerSpec
from rewardsteer.core.result import Result
from rewardsteer.data.readers import Record, column_key, is_blank
from rewardsteer.errors import InputError
from rewardsteer.request.request import Request, nth_seed
from rewardsteer.rewards.requirements.constraints import Keywords, MaxWords

OWN_COLUMNS = ("row", "line", *(field.name for field in fields(Result)))
ALIASES = {"word_limit": "max_words", "maxwords": "max_words", "keyword": "keywords", "key_words": "keywords"}


def request_for(row: int, record: Record, prompt_columns: Sequence[str], defaults: Defaults, soft: bool) -> Request:
    if record.problem:
        raise InputError(record.problem)
    cells = {known_as(name): value for name, value in record.columns.items() if not is_blank(value)}
    column = next((name for name in prompt_columns if name in cells), None)
    if column is None:
        raise InputError(f"The prompt is empty: fill in {' or '.join(prompt_columns)}.")
    prompt: Any = structured(cells.pop(column)) if column == "messages" else cells.pop(column)
    if column == "instruction" and isinstance(prompt, str) and "input" in cells:  # Alpaca's layout
        prompt = f"{prompt}\n\n{cells['input']}"
    readers: dict[str, Callable[[object], object]] = {"max_words": _whole, "regex": lambda value: value}
    own = SteerSpec.parse({key: readers.get(key, structured)(cells[key]) for key in KEYS if key in cells}, soft)
    options = defaults.options(own.added_to(defaults.steer, replacing=(Keywords, MaxWords)))
    options["system"] = cells.get("system", options.get("system"))
    options["temperature"] = _number(cells.get("temperature", options.get("temperature")))
    return Request.parse(prompt, options | {"seed": seed_for(row, defaults)})


def seed_for(row: int, defaults: Defaults) -> int:
    return nth_seed(defaults.sampling["seed"], row - 1)


def output_row(row: int, record: Record, result: Result) -> dict[str, Any]:
    return {"row": row, "line": record.line, **input_columns(record), **result.to_dict()}


def input_columns(record: Record) -> dict[str, Any]:
    """As JSON can hold them."""
    return {name: _plain(value) for name, value in renamed(record.columns, OWN_COLUMNS).items()}


def renamed(columns: Mapping[str, Any], taken: Container[str]) -> dict[str, Any]:
    """A column with a taken name gets the prefix input_, so that both survive."""
    kept = {}
    for name, value in columns.items():
        free = name
        while free in taken or free in kept or (free != name and free in columns):
            free = f"input_{free}"
        kept[free] = value
    return kept


def known_as(name: str) -> str:
    return ALIASES.get(column_key(name), column_key(name))


def structured(value: object) -> object:
    """A spreadsheet's cells are all text, so lists and objects come as JSON."""
    if isinstance(value, str) and value.lstrip()[0] in "[{":
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{value[:60]!r} is not JSON: use double quotes, or a plain list such as a, b.") from None
    return value


def _whole(value: object) -> object:
    """Data frames turn whole numbers into floats. "1.000" stays text, to be refused: it may be one or a thousand."""
    if isinstance(value, str) and re.fullmatch(r"\s*\+?\d{1,9}([.,]00?|\.\d+[eE]\+?0?\d)?\s*", value):
        value = float(value.replace(",", "."))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _number(value: object) -> object:
    is_written = isinstance(value, str) and re.fullmatch(r"\s*(\d+[.,]?\d*|[.,]\d+)\s*", value)
    return float(str(value).replace(",", ".")) if is_written else value


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)
