"""The server's config file. What it says becomes what the flags would have said."""

import argparse
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from rewardsteer.cli.specs import RewardSpec, parse_method, parse_reward
from rewardsteer.cli.steering import RunConfig
from rewardsteer.config.steer_spec import SteerSpec
from rewardsteer.data.toml_file import read_toml
from rewardsteer.errors import InputError
from rewardsteer.server.rules import EVERYTHING, REFUSAL, Limits, Opened, Rules

T = TypeVar("T", Limits, Opened)

TEXTS = (
    "model",
    "base_url",
    "judge_url",
    "served_name",
    "chat_template",
    "judge_model",
    "device",
    "reward_device",
    "dtype",
    "system",
    "refusal",
)
FLAGS = (
    *TEXTS,
    "cache_gb",
    "timeout",
    "max_requests",
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "stop",
    "thinking",
)
TABLES = ("rewards", "steer", "open", "limits")
REWARD_OPTIONS = ("format", "chat_template", "device", "dtype", "base_url")


def read(arguments: argparse.Namespace) -> tuple[RunConfig, Rules]:
    """Flags win over the file's values, and add to its rewards and requirements."""
    config = _load(arguments.config) if arguments.config else {}
    for name in FLAGS:
        if getattr(arguments, name) is None:
            setattr(arguments, name, config.get(name))
    flags = RunConfig.read(arguments)
    described = dict(config.get("steer", {}))
    if isinstance(described.get("method"), str):
        described["method"] = parse_method(described["method"])
    steer = flags.steer.added_to(SteerSpec.parse(described))
    named = {name: _reward(name, table) for name, table in config.get("rewards", {}).items()}
    steering = replace(flags, steer=steer, specs={**flags.specs, **named})
    opened = _opened(_build(Opened, "open", config.get("open", {})), arguments.open)
    for name in () if isinstance(opened.weights, bool) else opened.weights:
        if name not in steering.specs:
            raise InputError(
                f"There is no reward named {name!r} to open: choose from {', '.join(steering.specs) or 'none'}."
            )
    limits = _build(Limits, "limits", config.get("limits", {}))
    return steering, Rules(steer, opened, limits, REFUSAL if arguments.refusal is None else arguments.refusal)


def _load(path: Path) -> dict[str, Any]:
    config = read_toml(path, str(path))
    _check_keys(str(path), config, (*FLAGS, *TABLES))
    for name, value in config.items():
        if (name in TABLES) != isinstance(value, dict) or (name in TEXTS and not isinstance(value, str)):
            raise InputError(
                f"In {path}, {name} must be {'a table' if name in TABLES else 'a plain value of its kind'}."
            )
    return config


def _reward(name: str, table: Any) -> RewardSpec:
    _check_keys(f"rewards.{name}", table, ("model", "label", "principle", "python", *REWARD_OPTIONS))
    if sum(key in table for key in ("model", "principle", "python")) != 1 or not all(
        isinstance(v, str) for v in table.values()
    ):
        raise InputError(f"rewards.{name} needs exactly one of model, principle and python, and its values in quotes.")
    if "model" in table:
        options = {key: table[key] for key in REWARD_OPTIONS if key in table}
        return RewardSpec(table["model"], table.get("label"), options=options, alias=name)
    if "principle" in table:
        return RewardSpec(name, principle=table["principle"])
    own = parse_reward(table["python"]).own
    if own is None:
        raise InputError(f"rewards.{name}: cannot find the module of {table['python']!r}: write module:Name.")
    own.name = name
    return RewardSpec(name, own=own)


def _opened(opened: Opened, flags: list[str]) -> Opened:
    names = [each.name for each in fields(Opened)]
    for item in (item.strip() for flag in flags for item in flag.split(",")):
        if item not in (*names, "all"):
            raise InputError(f"Cannot open {item!r}: choose from all, {', '.join(names)}; ranges go in --config.")
        opened = EVERYTHING if item == "all" else replace(opened, **{item: True})
    return opened


def _build(kind: type[T], name: str, table: Mapping[str, Any]) -> T:
    _check_keys(name, table, [each.name for each in fields(kind)])
    return kind(**table)


def _check_keys(where: str, table: object, known: Any) -> None:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table, with some of {', '.join(known)}.")
    if unknown := [key for key in table if key not in known]:
        raise InputError(f"Unknown key {unknown[0]!r} in {where}: choose from {', '.join(known)}.")
