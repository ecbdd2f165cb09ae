"""Reads a config file."""

import tomllib
from importlib.resources.abc import Traversable
from typing import Any

from rewardsteer.errors import InputError, summary


def read_toml(file: Traversable, name: str) -> dict[str, Any]:
    """The file's tables. `name` is what the user called the file."""
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name} as TOML ({summary(error)}).") from None
