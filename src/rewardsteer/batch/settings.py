"""The way from a configuration to the settings that a job stores, and back when it resumes."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rewardsteer.batch.manifest import Manifest, method_settings
from rewardsteer.config.models import DEFAULT_MODEL
from rewardsteer.config.run_config import RunConfig
from rewardsteer.config.user_code import parse_method
from rewardsteer.core.conversation import Conversation
from rewardsteer.methods.base import Method
from rewardsteer.request.options import SAMPLING_SETTINGS
from rewardsteer.rewards.entailment import DEFAULT_NLI_MODEL
from rewardsteer.rewards.requirements.base import Requirement

# These change where and how fast a job runs, but not what it answers.
PLACES = ("device", "reward_device", "base_url", "reward_url", "judge_url")
PACES = ("cache_gb", "timeout", "max_requests")


def stored_settings(config: RunConfig, own: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that define a job, with the command's `own`. Unset ones are left out, so releases can add some."""
    settings = {name: value for name, value in config.given.items() if name not in PLACES + PACES}
    settings["model"] = config.models.model
    if config.steer.method:
        settings["method"] = _described(config.steer.method)
    settings |= {name: value for name, value in own.items() if value is not None}
    return dict(json.loads(json.dumps(settings, default=name_of)))


def todays_defaults(config: RunConfig) -> dict[str, Any]:
    """This release's value for each setting that a command may leave out."""
    defaults = {name: each.default for name, each in SAMPLING_SETTINGS.items() if isinstance(each.default, int | float)}
    del defaults["temperature"]  # Each method has its own.
    if config.steer.method:
        with suppress(TypeError):  # A user's method may have a setting without a default.
            defaults |= method_settings(_described(type(config.steer.method)()))
    return {"model": DEFAULT_MODEL, "judge_model": DEFAULT_NLI_MODEL, **defaults}


def resumed(config: RunConfig, stored: Manifest, today: Manifest) -> RunConfig:
    """`config` with the defaults that the job began with."""
    outdated = stored.outdated_defaults(today)
    return RunConfig.parse(changed(config.given, outdated)) if outdated else config


def changed(given: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`given` with other values for some settings, which may be the method's, as in `method.period`."""
    own = {name.removeprefix("method."): value for name, value in changes.items() if name.startswith("method.")}
    settings = {**given, **{name: value for name, value in changes.items() if not name.startswith("method.")}}
    method: Any = own and parse_method(settings["method"])
    return settings | {"method": replace(method, **own)} if own else settings


def name_of(value: Any) -> str:
    """A Python object in words, the same in every process."""
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Requirement):
        return value.instruction(Conversation.parse("?")) or value.name
    return str(getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__))


def _described(method: Method) -> dict[str, Any]:
    """Its description, without the addresses in memory that a function's repr has."""
    described = method.describe().items()
    return {
        key: re.sub(" at 0x[0-9a-fA-F]+", "", value) if isinstance(value, str) else value for key, value in described
    }


def needed_columns(config: RunConfig) -> Sequence[str]:
    """The columns that the user's own rewards and requirements name."""
    own = [*(spec.own for spec in config.rewards.values() if spec.own), *config.steer.requirements]
    return [name for each in own for name in each.needed_columns]
