"""The errors that users are meant to see. Each message is one line that says what to do."""

import importlib
import math
import sys
from types import ModuleType


class SteerError(Exception):
    """Base of rewardsteer's own errors."""


class InputError(SteerError, ValueError):
    """The request cannot be run as it was given."""


class ModelError(SteerError):
    """A model cannot be loaded, or is the wrong kind for its job."""


class RewardError(SteerError):
    """A reward raised, or returned something that is not a score."""


class ServerError(SteerError):
    """Another server refused a call, or gave a reply that cannot be used."""


class UnavailableError(ServerError):
    """Another server stayed out of reach, silent or overloaded through every retry."""


def summary(error: BaseException) -> str:
    """Another library's error, on one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def message_of(error: BaseException) -> str:
    """Any error on one line: our own as it is written, another library's in summary."""
    return str(error) if isinstance(error, SteerError) else summary(error)


def check_integer(name: str, value: object, low: int, high: int) -> None:
    """Raise an `InputError` unless `value` is a whole number in this range."""
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {_shown(value)}.")


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    """Raise an `InputError` unless `value` is a finite number in this range."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
        raise InputError(f"{name} must be a finite number, not {_shown(value)}.")
    if not low <= value <= high:
        raise InputError(f"{name} must be from {low:g} to {high:g}, not {_shown(value)}.")


def _shown(value: object) -> str:
    """Python refuses to write out a very long integer."""
    return "one that large" if isinstance(value, int) and abs(value) > 10**40 else f"{value!r:.60}"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that one of our extras installs, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SteerError(f'{purpose} needs {module}: in your clone, run pip install ".[{extra}]".') from error
