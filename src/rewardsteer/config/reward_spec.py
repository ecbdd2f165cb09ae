"""Rewards that are described and not yet loaded, from their short form or from a table."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from rewardsteer.config.user_code import is_module, load_instance
from rewardsteer.core.settings import check_keys
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Reward, as_reward

SOURCES = ("model", "principle", "python")
MODEL_OPTIONS = ("format", "chat_template", "device", "dtype", "quantize", "base_url")


class RewardSpec(NamedTuple):
    """A model with perhaps a label, a user's `own` reward, or a `principle` to judge."""

    model: str
    label: str | None = None
    weight: float | None = None
    own: Reward | None = None
    options: Mapping[str, str] = MappingProxyType({})  # in place of the settings that all rewards share
    alias: str | None = None
    principle: str | None = None

    @property
    def name(self) -> str:
        """What weights and thresholds call it."""
        return self.alias or (self.model if self.label is None else f"{self.model}:{self.label}")

    def check_weight(self) -> None:
        """Refuse a label without a weight, so that nobody maximises toxicity by omission."""
        if self.label is not None and self.weight is None:
            name = self.name
            raise InputError(f"A label needs its weight: write {name}=-5 to avoid it, or {name}=1 to seek it.")


def parse_reward(text: str) -> RewardSpec:
    """Read ID[:LABEL][=WEIGHT], or module:Name[=WEIGHT]."""
    name, weight = (text, None) if "=" not in text or _is_model_folder(text) else _split_weight(text)
    model, colon, label = name.rpartition(":")
    if not colon or _is_model_folder(name):
        return RewardSpec(name, weight=weight)
    if _is_model_folder(model) or not is_module(model):
        return RewardSpec(model, label, weight)
    return RewardSpec(name, weight=weight, own=as_reward(load_instance(model, label)))


def parse_rewards(given: Iterable[object]) -> list[RewardSpec]:
    """Read short forms, rewards that are loaded already, and functions. A weighted sum gives one for each term."""
    specs: list[RewardSpec] = []
    for each in given:
        if isinstance(each, str):
            specs.append(parse_reward(each))
            continue
        for reward, weight in as_reward(each).terms.items():
            is_taken = any(spec.name == reward.name for spec in specs)
            alias = f"{reward.name}#{len(specs) + 1}" if is_taken else None
            specs.append(RewardSpec(reward.name, weight=weight, own=reward, alias=alias))
    return specs


def parse_reward_table(name: str, table: object) -> RewardSpec:
    """Read the table [rewards.NAME] of a config file."""
    where = f"rewards.{name}"
    if not isinstance(table, Mapping) or not all(isinstance(value, str) for value in table.values()):
        raise InputError(f"{where} must be a table, with its values in quotes.")
    check_keys(table, (*SOURCES, "label", *MODEL_OPTIONS), where)
    if sum(key in table for key in SOURCES) != 1:
        raise InputError(f"{where} needs exactly one of model, principle and python.")
    if "model" in table:
        options = {key: table[key] for key in MODEL_OPTIONS if key in table}
        return RewardSpec(table["model"], table.get("label"), options=options, alias=name)
    if "principle" in table:
        return RewardSpec(name, principle=table["principle"])
    own = parse_reward(table["python"]).own
    if own is None:
        raise InputError(f"{where}: cannot find the module of {table['python']!r}: write module:Name.")
    own.name = name
    return RewardSpec(name, own=own)


def weights_of(specs: Iterable[RewardSpec]) -> dict[str, float]:
    """Each reward's weight by its name. A reward that is given twice has both weights."""
    weights: dict[str, float] = {}
    for spec in specs:
        weights[spec.name] = weights.get(spec.name, 0) + (1 if spec.weight is None else spec.weight)
    return weights


def _split_weight(text: str) -> tuple[str, float]:
    name, _, written = text.rpartition("=")
    try:
        weight = float(written)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise InputError(f"The weight in {text!r} must be a number, as in {name}=-5.")
    return name, weight


def _is_model_folder(name: str) -> bool:
    return any(Path(name, file).is_file() for file in ("config.json", "adapter_config.json"))
