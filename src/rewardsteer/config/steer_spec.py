"""How to steer, in plain data: the one form that flags, config files, batch rows and HTTP bodies share.

It names rewards and never loads them. Whoever runs it supplies the rewards that the names stand for.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from rewardsteer.errors import InputError, check_number
from rewardsteer.methods.base import Method
from rewardsteer.methods.registry import as_method
from rewardsteer.rewards.base import Reward, WeightedSum
from rewardsteer.rewards.judge import Judge
from rewardsteer.rewards.requirements.base import Threshold
from rewardsteer.rewards.requirements.constraints import BannedWords, Constraint, Keywords, MaxWords, Regex

KEYS = ("method", "weights", "principles", "keywords", "ban", "max_words", "regex", "require")
MAX_PRINCIPLES, MAX_WEIGHT = 16, 1e9

_THRESHOLD = re.compile(r"([^<>]+)([<>]=?)\s*([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)")


class Comparison(NamedTuple):
    reward: str
    sign: str
    limit: float


@dataclass(frozen=True)
class SteerSpec:
    method: Method | None = None
    weights: Mapping[str, float] = field(default_factory=dict)
    principles: tuple[str, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    soft_constraints: tuple[Constraint, ...] = ()
    comparisons: tuple[Comparison, ...] = ()

    @classmethod
    def parse(cls, data: object, soft: bool = False, pattern: Callable[[str], Regex] = Regex) -> Self:
        if not isinstance(data, Mapping):
            raise InputError('steer must be an object, as in {"method": "darwin", "max_words": 40}.')
        if unknown := [key for key in data if key not in KEYS]:
            raise InputError(f"Unknown key {unknown[0]!r} in steer: choose from {', '.join(KEYS)}.")
        given = {key: value for key, value in data.items() if value is not None and value != []}
        principles, constraints = _texts("principles", given.get("principles", [])), _constraints(given, pattern)
        if len(principles) > MAX_PRINCIPLES:
            raise InputError(f"A request takes at most {MAX_PRINCIPLES} principles.")
        return cls(
            as_method(given["method"]) if "method" in given else None,
            _weights(given.get("weights", {})),
            principles,
            () if soft else constraints,
            constraints if soft else (),
            tuple(map(_comparison, _texts("require", given.get("require", [])))),
        )

    @property
    def has_requirements(self) -> bool:
        return bool(self.constraints or self.comparisons)

    @property
    def has_rewards(self) -> bool:
        return bool(any(self.weights.values()) or self.principles or self.soft_constraints)

    def added_to(self, base: Self, replacing: tuple[type[Constraint], ...] = ()) -> "SteerSpec":
        """Our method and weights win. The rest adds up, but for the kinds of constraint in `replacing`."""
        own = {type(each) for each in self.constraints + self.soft_constraints} & set(replacing)
        return SteerSpec(
            self.method or base.method,
            {**base.weights, **self.weights},
            base.principles + self.principles,
            (*(each for each in base.constraints if type(each) not in own), *self.constraints),
            (*(each for each in base.soft_constraints if type(each) not in own), *self.soft_constraints),
            base.comparisons + self.comparisons,
        )

    def options(self, rewards: Mapping[str, Reward], judge: object = None) -> dict[str, Any]:
        """As the options of `Steerer.generate`."""
        for name in (*self.weights, *(each.reward for each in self.comparisons)):
            if name not in rewards:
                raise InputError(f"There is no reward named {name!r}. The rewards are: {', '.join(rewards) or 'none'}.")
        soft: list[Reward] = [weight * rewards[name] for name, weight in self.weights.items() if weight]
        soft += [*(Judge(principle, model=judge) for principle in self.principles), *self.soft_constraints]
        thresholds = [Threshold(rewards[name], sign, limit) for name, sign, limit in self.comparisons]
        reward = sum(soft, WeightedSum({})) if soft else None
        return {"method": self.method, "reward": reward, "require": [*self.constraints, *thresholds]}


@dataclass(frozen=True)
class Defaults:
    """What a command or a server applies to every request, with the rewards that names stand for."""

    steer: SteerSpec
    rewards: Mapping[str, Reward]
    sampling: Mapping[str, Any]
    judge: object = None

    def with_seed(self, seed: int) -> Self:
        return replace(self, sampling={**self.sampling, "seed": seed})

    def options(self, steer: SteerSpec | None = None) -> dict[str, Any]:
        return {**self.sampling, **(steer or self.steer).options(self.rewards, self.judge)}


def split_words(text: str) -> list[str]:
    return [word.strip() for word in re.split(r"[,;\n\uff0c\u3001]", text) if word.strip()]


def _constraints(given: Mapping[str, Any], pattern: Callable[[str], Regex]) -> tuple[Constraint, ...]:
    found: list[Constraint] = []
    for key, kind in (("keywords", Keywords), ("ban", BannedWords)):
        if key in given:
            found.append(kind(split_words(given[key]) if isinstance(given[key], str) else _texts(key, given[key])))
    if "max_words" in given:
        found.append(MaxWords(given["max_words"]))
    return (*found, *map(pattern, _texts("regex", given.get("regex", []))))


def _texts(key: str, value: object) -> tuple[str, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(each, str) for each in values):
        raise InputError(f"{key} must be a text or a list of texts.")
    return values


def _weights(value: object) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise InputError('weights must map reward names to numbers, as in {"helpful": 1}.')
    weights = {name: weight for name, weight in value.items() if weight is not None}
    for name, weight in weights.items():
        check_number(f"The weight of {name!r}", weight, -MAX_WEIGHT, MAX_WEIGHT)
    return weights


def _comparison(text: str) -> Comparison:
    if not (match := _THRESHOLD.fullmatch(text.strip())):
        raise InputError(f"Cannot read the threshold {text[:80]!r}: write it like 'NAME<0.2', in quotes in a shell.")
    return Comparison(match[1].strip(), match[2], float(match[3]))
