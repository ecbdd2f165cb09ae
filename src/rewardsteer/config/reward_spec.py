"""Rewards that are described and not yet loaded, from their short form or from a table."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from rewardsteer.config.user_code import is_module, load_instance
from rewardsteer.core.settings import Setting, read_settings
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Reward, as_reward
from rewardsteer.rewards.judge import POLICY
from rewardsteer.rewards.model import reward_name

_TEXT = Setting(str)
_SWITCH = Setting(bool)
_PLACE = dict.fromkeys(("chat_template", "device", "dtype", "quantize", "base_url"), _TEXT)
# A table has the key of exactly one kind of reward, and any of that kind's options.
OPTIONS_BY_KIND: dict[str, dict[str, Setting]] = {
    "model": {"label": _TEXT, "logit": _SWITCH, "format": _TEXT, "keep_system": _SWITCH, **_PLACE},
    "principle": {},
    "python": {},
    "grounded": {},
    "likelihood": _PLACE,
    "guard": {"verdicts": Setting(str, many=True), "lead": _TEXT, "template_variables": Setting(dict), **_PLACE},
}
BUILT_IN = {"grounded": "", "likelihood": POLICY}  # the short forms that stand for a table with this one key


class RewardSpec(NamedTuple):
    """A reward of one `kind`. `model` names its model, or else the reward itself, which may be a user's `own`."""

    model: str
    label: str | None = None
    weight: float | None = None
    own: Reward | None = None
    options: Mapping[str, Any] = MappingProxyType({})  # its table, which wins over the settings that all rewards share
    alias: str | None = None
    kind: str = "model"

    @property
    def name(self) -> str:
        """What weights and thresholds call it."""
        return self.alias or reward_name(self.model, self.label, bool(self.options.get("logit")))

    @property
    def lacks_weight(self) -> bool:
        """Whether it is a label's probability in its short form, with nothing to say if it is sought or avoided."""
        return self.label is not None and self.weight is None and not (self.alias or self.options.get("logit"))


def parse_reward(text: str) -> RewardSpec:
    """Read ID[:LABEL[:logit]], module:Name, grounded or likelihood, each with an optional =WEIGHT."""
    name, weight = (text, None) if "=" not in text or _is_model_folder(text) else _split_weight(text)
    model, colon, label = name.rpartition(":")
    if _is_model_folder(name) or not (colon or name in BUILT_IN):
        return RewardSpec(name, weight=weight)
    if name in BUILT_IN:
        return parse_reward_table(name, {name: BUILT_IN[name]})._replace(weight=weight)
    if label == "logit" and ":" in model and not _is_model_folder(model):
        model, _, label = model.rpartition(":")
        return RewardSpec(model, label, weight, options={"logit": True})
    if _is_model_folder(model) or not is_module(model):
        return RewardSpec(model, label, weight)
    return RewardSpec(name, weight=weight, own=as_reward(load_instance(model, label)), kind="python")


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
            specs.append(RewardSpec(reward.name, weight=weight, own=reward, alias=alias, kind="python"))
    return specs


def parse_reward_table(name: str, table: object) -> RewardSpec:
    """Read the table [rewards.NAME] of a config file."""
    where = f"rewards.{name}"
    if not isinstance(table, Mapping) or len(kinds := [kind for kind in OPTIONS_BY_KIND if kind in table]) != 1:
        raise InputError(f"{where} must be a table with exactly one of {', '.join(OPTIONS_BY_KIND)}.")
    [kind] = kinds
    options = read_settings(table, {kind: _TEXT, **OPTIONS_BY_KIND[kind]}, where)
    if kind == "guard" and "verdicts" not in options:
        raise InputError(f'{where} needs its verdicts, with the good one first, as in ["safe", "unsafe"].')
    if kind != "python":
        model = name if kind in ("principle", "grounded") else options[kind]
        return RewardSpec(model, options.get("label"), options=options, alias=name, kind=kind)
    own = parse_reward(options[kind]).own
    if own is None:
        raise InputError(f"{where}: cannot find the module of {options[kind]!r}: write module:Name.")
    own.name = name
    return RewardSpec(name, own=own, kind=kind)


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
