"""A user's own methods, rewards and metrics, named as module:Name."""

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rewardsteer.errors import InputError, summary
from rewardsteer.methods.base import Method
from rewardsteer.methods.registry import METHODS, as_method, build_method, parse_settings


def parse_method(given: object) -> Method:
    """Whatever `generate` takes as a method, or module:Name[:KEY=VALUE,...]. Vote's `answer` may be module:name."""
    if isinstance(given, Mapping):
        return as_method(_with_own_answer(given))
    if not isinstance(given, str):
        return as_method(given)
    module, _, rest = given.partition(":")
    name, _, settings = rest.partition(":")
    if module in METHODS or not name.isidentifier() or not is_module(module):
        return parse_method({"name": module, **parse_settings(rest)}) if module in METHODS else as_method(given)
    found = load_name(module, name)
    if isinstance(found, type) and issubclass(found, Method):
        return build_method(found, parse_settings(settings))
    if not isinstance(found, Method) or settings:
        raise InputError(f"{module}:{name} must be a subclass of rewardsteer.Method.")
    return found


def _with_own_answer(method: Mapping[str, Any]) -> Mapping[str, Any]:
    answer = method.get("answer")
    module, colon, name = answer.partition(":") if isinstance(answer, str) else ("", "", "")
    return {**method, "answer": load_name(module, name)} if colon and is_module(module) else method


def is_module(name: str) -> bool:
    """Whether `name` is a module of the working folder or of an installed package."""
    if not all(part.isidentifier() for part in name.split(".")):
        return False
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.util.find_spec(name.partition(".")[0]) is not None


def load_name(module: str, name: str) -> Any:
    """What `module` calls `name`."""
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:  # A user's module can raise anything.
        raise InputError(f"Cannot load {module}:{name} ({summary(error)}).") from error


def load_instance(module: str, name: str) -> Any:
    """What `module` calls `name`, or an instance of it if it is a class."""
    found = load_name(module, name)
    try:
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise InputError(
            f"Cannot create {module}:{name} without arguments ({summary(error)}): name an instance."
        ) from error
