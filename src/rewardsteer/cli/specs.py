"""Reads the short forms that name rewards and methods on the command line."""

import importlib.util
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from rewardsteer.errors import InputError, summary
from rewardsteer.methods.base import Method
from rewardsteer.methods.registry import METHODS, as_method, build_method, parse_settings
from rewardsteer.rewards.base import Reward, as_reward
from rewardsteer.rewards.judge import Judge


class RewardSpec(NamedTuple):
    """A model with perhaps a label, a user's `own` reward, or a `principle` to judge."""

    model: str
    label: str | None = None
    weight: float | None = None
    own: Reward | None = None
    options: Mapping[str, str] = MappingProxyType({})  # in place of the flags'
    alias: str | None = None
    principle: str | None = None

    @property
    def name(self) -> str:
        return self.alias or (self.model if self.label is None else f"{self.model}:{self.label}")

    def stand_in(self) -> Reward:
        reward = Reward() if self.principle is None else Judge(self.principle)
        reward.name = self.name
        return reward if self.own is None else self.own


def parse_reward(text: str) -> RewardSpec:
    """ID[:LABEL][=WEIGHT], or module:Name[=WEIGHT]."""
    name, weight = (text, None) if "=" not in text or _is_model_folder(text) else _split_weight(text)
    model, colon, label = name.rpartition(":")
    if not colon or _is_model_folder(name):
        return RewardSpec(name, weight=weight)
    if not _is_module(model):
        return RewardSpec(model, label, weight)
    found = _load(model, label)
    return RewardSpec(name, weight=weight, own=as_reward(_instance(found, name) if isinstance(found, type) else found))


def require_weight(spec: RewardSpec) -> None:
    if spec.label is not None and spec.weight is None:
        raise InputError(f"A label needs its weight: write {spec.name}=-5 to avoid it, or {spec.name}=1 to seek it.")


def parse_method(text: str) -> Method:
    """NAME[:KEY=VALUE,...], or module:Name[:KEY=VALUE,...]."""
    module, _, rest = text.partition(":")
    name, _, settings = rest.partition(":")
    if module in METHODS or not name.isidentifier() or not _is_module(module):
        return as_method(text)
    found = _load(module, name)
    if isinstance(found, type) and issubclass(found, Method):
        return build_method(found, parse_settings(settings))
    if not isinstance(found, Method) or settings:
        raise InputError(f"{module}:{name} must be a subclass of rewardsteer.Method.")
    return found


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


def _is_module(name: str) -> bool:
    if _is_model_folder(name) or not all(part.isidentifier() for part in name.split(".")):
        return False
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.util.find_spec(name.partition(".")[0]) is not None


def _load(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:  # A user's module can raise anything.
        raise InputError(f"Cannot load {module}:{name} ({summary(error)}).") from error


def _instance(kind: type, name: str) -> object:
    try:
        return kind()
    except Exception as error:
        raise InputError(f"Cannot create {name} without arguments ({summary(error)}): name an instance.") from error
