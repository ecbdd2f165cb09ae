"""Methods by name, as the command line and files give them."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from rewardsteer.errors import InputError
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import BestOfN, Replacement
from rewardsteer.methods.darwin.algorithm import Darwin
from rewardsteer.methods.deal.algorithm import ARGS, DeAL
from rewardsteer.methods.sample import Sample

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Sample, BestOfN, Replacement, Darwin, DeAL, ARGS)
}

MethodLike = Method | str | Mapping[str, Any]


def as_method(method: object) -> Method:
    """From a method, "darwin:cycles=2" or {"name": "darwin", "cycles": 2}."""
    if isinstance(method, Method):
        return method
    if isinstance(method, str):
        name, _, settings = method.partition(":")
        return build_method(_named(name), parse_settings(settings))
    if isinstance(method, Mapping):
        return build_method(_named(method.get("name")), {key: method[key] for key in method if key != "name"})
    raise InputError(f"method must be like Darwin(cycles=2) or 'darwin:cycles=2', not {method!r}.")


def parse_settings(text: str) -> dict[str, Any]:
    settings = {}
    for item in filter(str.strip, text.split(",")):
        key, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"The setting {item!r} has no value: write KEY=VALUE, as in darwin:cycles=2.")
        settings[key.strip().replace("-", "_")] = _parse_value(value.strip())
    return settings


def build_method(kind: type[Method], settings: Mapping[str, Any]) -> Method:
    signature = inspect.signature(kind)
    try:
        signature.bind(**settings)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "none"
        raise InputError(f"{kind.name or kind.__name__}: {error}. Its settings are: {known}.") from None
    return kind(**settings)


def _named(name: object) -> type[Method]:
    key = str(name).strip().lower().replace("_", "-")
    if key not in METHODS:
        raise InputError(f"Unknown method {name!r}: choose one of {', '.join(METHODS)}.")
    return METHODS[key]


def _parse_value(text: str) -> Any:
    try:
        return json.loads("null" if text.lower() == "none" else text.lower())
    except ValueError:
        return text
