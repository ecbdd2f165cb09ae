"""What clients may change, and how much they may ask for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from rewardsteer.config.steer_spec import SteerSpec
from rewardsteer.errors import InputError, check_integer
from rewardsteer.methods.base import Method
from rewardsteer.methods.registry import METHODS

REFUSAL = "I can't give an answer that meets the requirements."


class ForbiddenError(InputError):
    """The request is well formed, but the operator has not opened what it changes."""


@dataclass(frozen=True)
class Limits:
    """The most that one request, or all of them together, may ask for."""

    body_bytes: int = 2_000_000
    prompt_tokens: int = 32_768
    max_tokens: int = 8_192
    choices: int = 16
    search_tokens: int = 2_000_000  # choices x max_tokens x the tokens that the method tries for each that it keeps
    beams: int = 128
    phrases: int = 200
    responses: int = 256  # to score at once
    queue: int = 256  # searches in flight

    def __post_init__(self) -> None:
        for each in fields(self):
            check_integer(f"The limit {each.name}", getattr(self, each.name), 1, 10**12)


@dataclass(frozen=True)
class Opened:
    """What clients may change. True opens all of something, and a setting or a weight opens to [lowest, highest]."""

    methods: bool | Mapping[str, Mapping[str, Sequence[Any]]] = False
    weights: bool | Mapping[str, Sequence[float]] = False
    requirements: bool = False
    principles: bool = False
    prefill: bool = False
    trace: bool = False  # It shows the answers that lost or were withheld.

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if not isinstance(value, bool) and not (each.name in ("methods", "weights") and isinstance(value, Mapping)):
                raise InputError(f"open.{each.name} must be true or false, or for methods and weights a table.")
        for name, settings in _entries(self.methods).items():
            if name not in METHODS or not isinstance(settings, Mapping):
                raise InputError(
                    f"open.methods must be like {{darwin = {{cycles = [1, 3]}}}}, with one of {', '.join(METHODS)}."
                )
            _check_ranges(settings, METHODS[name]().describe())
        _check_ranges(_entries(self.weights), _entries(self.weights))

    def check_names(self, rewards: Collection[str]) -> None:
        """Refuse a range for a weight that is not one of `rewards`."""
        for name in _entries(self.weights):
            if name not in rewards:
                known = ", ".join(rewards) or "none"
                raise InputError(f"There is no reward named {name!r} to open: choose from {known}.")


@dataclass(frozen=True)
class Rules:
    """What clients may change, how much they may ask for, and what they get in place of a withheld answer."""

    opened: Opened = field(default_factory=Opened)
    limits: Limits = field(default_factory=Limits)
    refusal: str = REFUSAL

    def check(self, asked: SteerSpec, usual: SteerSpec) -> None:
        """Refuse whatever a client has `asked` for that is neither `usual` nor opened."""
        for name, weight in asked.weights.items():
            if weight != usual.weights.get(name, 0) and self.opened.weights is not True:
                _check_within(f"the weight of {name!r:.200}", weight, _entries(self.opened.weights).get(name))
        if asked.method is not None and asked.method != usual.method and self.opened.methods is not True:
            self._check_method(asked.method, usual.method)
        self.demand("requirements", asked.has_requirements)
        self.demand("principles", bool(asked.principles))

    def demand(self, what: str, needed: bool, by: str = "it") -> None:
        """Refuse a request that has `needed` something that is not open."""
        if needed and not getattr(self.opened, what):
            raise ForbiddenError(f"The operator has not opened {what} to clients: leave {by} out.")

    def _check_method(self, method: Method, usual: Method | None) -> None:
        ranges = _entries(self.opened.methods).get(method.name)
        if ranges is None:
            raise ForbiddenError(f"The operator has not opened the method {method.name} to clients: leave it out.")
        standard = (usual if usual and usual.name == method.name else type(method)()).describe()
        for setting, value in method.describe().items():
            if value != standard[setting]:
                _check_within(f"{setting} of {method.name}", value, ranges.get(setting))


def _entries(value: bool | Mapping[str, Any]) -> Mapping[str, Any]:
    return {} if isinstance(value, bool) else value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _check_ranges(ranges: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name, ends in ranges.items():
        if name not in known:
            raise InputError(f"There is no setting {name!r} to open: choose from {', '.join(known)}.")
        if not (
            isinstance(ends, list | tuple) and len(ends) == 2 and all(map(_is_number, ends)) and ends[0] <= ends[1]
        ):
            raise InputError(f"{name} must open to a range such as [0, 2], not {ends!r}.")


def _check_within(what: str, value: Any, ends: Sequence[float] | None) -> None:
    if ends is None:
        raise ForbiddenError(f"The operator has not opened {what} to clients: leave it out.")
    if not (_is_number(value) and ends[0] <= value <= ends[1]):
        raise ForbiddenError(f"The operator allows {what} from {ends[0]:g} to {ends[1]:g}, not {value!r}.")


EVERYTHING = Opened(True, True, True, True, True, True)
