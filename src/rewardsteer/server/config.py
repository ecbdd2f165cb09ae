"""The server's configuration: a TOML file, with the flags on top of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from rewardsteer.config.models import MODEL_SETTINGS
from rewardsteer.config.reward_spec import parse_reward_table
from rewardsteer.config.run_config import RUN_SETTINGS, RunConfig
from rewardsteer.core.settings import Help, Setting, check_keys, read_settings
from rewardsteer.data.toml_file import read_toml
from rewardsteer.errors import InputError
from rewardsteer.request.options import OPTION_SETTINGS
from rewardsteer.server.rules import EVERYTHING, REFUSAL, Limits, Opened, Rules

T = TypeVar("T", Limits, Opened)

KEY_VARIABLE = "REWARDSTEER_API_KEY"
SERVER_SETTINGS = {
    "served_name": Setting(str, Help("NAME", "the model's name for clients (default: --model)")),
    "refusal": Setting(str, Help("TEXT", "the reply when a requirement is not met")),
}
PLAIN_SETTINGS = SERVER_SETTINGS | MODEL_SETTINGS | OPTION_SETTINGS  # those at the top of the file
TABLES = ("rewards", "steer", "open", "limits")
OPENABLE = tuple(each.name for each in fields(Opened))


@dataclass(frozen=True)
class ServerConfig:
    """What the operator has set, checked before any model loads."""

    name: str
    run: RunConfig
    rules: Rules

    @classmethod
    def read(cls, path: Path | None, flags: Mapping[str, Any], opened: Sequence[str] = ()) -> Self:
        """Flags win over the file's values, and add to its rewards, its requirements and what it has `opened`."""
        plain, tables = _read_file(path) if path else ({}, {})
        given = plain | dict(flags)
        named = {name: parse_reward_table(name, table) for name, table in tables.get("rewards", {}).items()}
        run = RunConfig.parse({name: given.get(name) for name in RUN_SETTINGS}).on_top_of(
            tables.get("steer", {}), named
        )
        run.check(more_requirements=True)
        rules = Rules(
            _with_flags(_build(Opened, "open", tables), opened),
            _build(Limits, "limits", tables),
            given.get("refusal", REFUSAL),
        )
        rules.opened.check_names(run.rewards)
        return cls(given.get("served_name") or str(run.models.model), run, rules)


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    plain = read_toml(path, str(path))
    check_keys(plain, (*PLAIN_SETTINGS, *TABLES), str(path))
    tables = {name: plain.pop(name) for name in TABLES if name in plain}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InputError(f"In {path}, {name} must be a table.")
    return read_settings(plain, PLAIN_SETTINGS, str(path)), tables


def _build(kind: type[T], name: str, tables: Mapping[str, Any]) -> T:
    table = tables.get(name, {})
    check_keys(table, [each.name for each in fields(kind)], name)
    return kind(**table)


def _with_flags(opened: Opened, flags: Sequence[str]) -> Opened:
    for item in (item.strip() for flag in flags for item in flag.split(",")):
        if item not in (*OPENABLE, "all"):
            raise InputError(f"Cannot open {item!r}: choose from all, {', '.join(OPENABLE)}; ranges go in --config.")
        opened = EVERYTHING if item == "all" else replace(opened, **{item: True})
    return opened
