"""Reads a row's prompt and its own options."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardsteer.config.defaults import ROW_SETTINGS, Defaults
from rewardsteer.config.requirement_kinds import Form, keys_in_form
from rewardsteer.data.cells import Cells, as_number, as_whole_number, structured
from rewardsteer.data.readers import Record, is_blank
from rewardsteer.errors import InputError

ALIASES = {"word_limit": "max_words", "maxwords": "max_words", "keyword": "keywords", "key_words": "keywords"}


def cells_of(record: Record) -> Cells:
    """A record's cells, provided that it could be read."""
    if record.problem:
        raise InputError(record.problem)
    return Cells(record.columns)


def read_prompt(cells: Cells, prompt_columns: Sequence[str]) -> Any:
    """A row's prompt, as text or as messages."""
    column = next((name for name in prompt_columns if not is_blank(cells.get(name))), None)
    if column is None:
        raise InputError(f"The prompt is empty: fill in {' or '.join(prompt_columns)}.")
    prompt = structured(cells[column]) if column == "messages" else cells[column]
    if column == "instruction" and isinstance(prompt, str) and not is_blank(cells.get("input")):  # Alpaca's layout
        return f"{prompt}\n\n{cells['input']}"
    return prompt


def option_columns(names: Sequence[str], known: Sequence[str], prompt_columns: Sequence[str]) -> dict[str, str]:
    """Those of the columns that set one of the `known` options, each with the option's name."""
    options = {name: ALIASES.get(name, name) for name in names if name not in prompt_columns}
    return {name: option for name, option in options.items() if option in known}


def read_options(cells: Cells, columns: Mapping[str, str], defaults: Defaults, soft: bool) -> dict[str, Any]:
    """The keywords of `Steerer.generate` for a row, given its `option_columns`."""
    own = {option: _value(option, cells[name]) for name, option in columns.items() if not is_blank(cells.get(name))}
    return defaults.row_options(own, soft) | {"columns": cells}


def require_columns(needed: Sequence[str], columns: Sequence[str], source: object) -> None:
    """Refuse a `source` that lacks a column which one of the user's functions names."""
    if missing := [name for name in needed if name not in columns]:
        raise InputError(
            f"Your function takes {missing[0]}, but the columns of {source} are {', '.join(columns[:20])}."
        )


def _value(option: str, cell: object) -> object:
    """A cell's value, allowing for the ways in which spreadsheets and data frames save one."""
    setting = ROW_SETTINGS[option]
    if setting.kind in (int, float):
        return as_whole_number(cell) if setting.kind is int else as_number(cell)
    is_plain_text = option in keys_in_form(Form.PATTERNS) or (setting.kind is str and not setting.many)
    return cell if is_plain_text else structured(cell)
