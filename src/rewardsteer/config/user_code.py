"""A user's own methods, rewards, requirements and metrics, named as module:Name."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rewardsteer.core.settings import listed
from rewardsteer.errors import InputError, summary
from rewardsteer.methods.base import Method
from rewardsteer.methods.registry import METHODS, as_method, build_method, parse_settings


def with_user_code(steer: Mapping[str, Any]) -> dict[str, Any]:
    """A `steer` table, with the method and the requirements that it names imported. No row or client may do that."""
    loaded = dict(steer)
    if "method" in steer:
        loaded["method"] = parse_method(steer["method"])
    if "require" in steer:
        loaded["require"] = [_imported(each, load_instance) for each in listed(steer["require"])]
    return loaded


def parse_method(given: object) -> Method:
    """Whatever `generate` takes as a method, or module:Name[:KEY=VALUE,...]. Vote's `answer` may be module:name."""
    if isinstance(given, Mapping):
        return as_method(
            {key: _imported(value, load_name) if key == "answer" else value for key, value in given.items()}
        )
    if not isinstance(given, str):
        return as_method(given)
    module, _, rest = given.partition(":")
    name, _, settings = rest.partition(":")
    if module in METHODS:
        return parse_method({"name": module, **parse_settings(rest)})
    if not (name.isidentifier() and is_module(module)):
        return as_method(given)
    found = load_name(module, name)
    if isinstance(found, type) and issubclass(found, Method):
        return build_method(found, parse_settings(settings))
    if not isinstance(found, Method) or settings:
        raise InputError(f"{module}:{name} must be a subclass of rewardsteer.Method.")
    return found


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


def _imported(value: object, load: Callable[[str, str], object]) -> object:
    """What `value` names, if it is written as module:name, and else `value` itself."""
    module, _, name = value.partition(":") if isinstance(value, str) else ("", "", "")
    return load(module, name) if name.isidentifier() and is_module(module) else value
