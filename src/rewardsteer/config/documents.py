"""Schemas and grammars that a configuration gives as files. A row or a client never names a file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rewardsteer.config.requirement_kinds import Form, keys_in_form
from rewardsteer.errors import InputError

SUFFIXES = (".json", ".lark", ".txt")


def with_documents(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with each file's text in place of its name. A job then notices when the file changes."""
    keys = keys_in_form(Form.SCHEMA, Form.GRAMMAR)
    return {key: _read(value) if key in keys and _names_a_file(value) else value for key, value in settings.items()}


def _names_a_file(value: object) -> bool:
    if isinstance(value, str):
        return os.path.exists(value) or ("\n" not in value and value.lower().endswith(SUFFIXES))  # noqa: PTH110
    return isinstance(value, os.PathLike)


def _read(name: str | os.PathLike[str]) -> str:
    try:
        return Path(name).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"{name} is not UTF-8: save it as UTF-8.") from None
