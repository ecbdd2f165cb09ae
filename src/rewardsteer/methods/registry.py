"""Methods by name, as the command line and files give them."""

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from rewardsteer.errors import InputError
from rewardsteer.methods.adaptive import Adaptive
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import BestOfN, Replacement
from rewardsteer.methods.darwin.algorithm import Darwin
from rewardsteer.methods.deal.algorithm import ARGS, DeAL
from rewardsteer.methods.sample import Sample
from rewardsteer.methods.vote import Vote

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Sample, Adaptive, BestOfN, Replacement, Darwin, DeAL, ARGS, Vote)
}

MethodLike = Method | str | Mapping[str, Any]

_SETTING = re.compile(
    r"""
    (?P<key>[\w-]+) \s* = \s*
    (?P<value> "(?:[^"\\]|\\.)*" | '[^']*' | .*? )
    (?= [ ]? (?: , \s* [\w-]+ \s* = | ,? [ ]? \Z ) )  # the next setting, or the end
    """,
    re.VERBOSE | re.DOTALL,
)
_WORDS = {"none": None, "null": None, "true": True, "false": False}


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
    """From KEY=VALUE,... A value may hold commas, and in quotes also what looks like another setting."""
    settings = {}
    rest = text.lstrip(", ")
    while rest:
        if (setting := _SETTING.match(rest)) is None:
            raise InputError(f"The setting {rest!r} has no value: write KEY=VALUE, as in darwin:cycles=2.")
        settings[setting["key"].replace("-", "_")] = _parse_value(setting["value"])
        rest = rest[setting.end() :].lstrip(", ")
    return settings


def build_method(kind: type[Method], settings: Mapping[str, Any]) -> Method:
    """A method of this kind, or an error that lists its settings."""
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
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
        return text[1:-1] if is_quoted else text
