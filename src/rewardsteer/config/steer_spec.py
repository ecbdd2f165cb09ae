"""How to steer, in plain data: the one form that flags, config files, batch rows and HTTP bodies share.

It names rewards and never loads them, and it reads no file. Whoever runs it supplies what the names stand for.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from rewardsteer.config.requirement_kinds import REQUIREMENT_KINDS, Form, RequirementKind, keys_in_form, split_words
from rewardsteer.core.conversation import check_text
from rewardsteer.core.settings import Help, Setting, read_settings
from rewardsteer.errors import InputError, check_number
from rewardsteer.methods.base import Method
from rewardsteer.methods.registry import METHODS, as_method
from rewardsteer.rewards.base import Comparison, Reward, WeightedSum
from rewardsteer.rewards.judge import Judge
from rewardsteer.rewards.requirements.base import Requirement
from rewardsteer.rewards.requirements.threshold import as_requirement

MAX_PRINCIPLES = 16
MAX_WEIGHT = 1e9

STEER_SETTINGS = {
    "method": Setting(object, Help("NAME[:KEY=VALUE,...]", f"{', '.join(METHODS)}, or your module:Name")),
    "weights": Setting(object),
    "principles": Setting(str, Help("TEXT", "a statement that a good answer makes true"), many=True),
    **{key: kind.setting for key, kind in REQUIREMENT_KINDS.items()},
    "require": Setting(
        object, Help("'ID:LABEL<0.2'", "require a threshold on a reward, or your module:name"), many=True
    ),
}

_THRESHOLD = re.compile(r"([^<>]+)([<>]=?)\s*([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)")


class NamedThreshold(NamedTuple):
    """A threshold on a reward that is known only by its name."""

    reward: str
    sign: str
    limit: float


class Rule(NamedTuple):
    """A requirement, with the key that asked for it. A `soft` one counts as a reward."""

    key: str
    requirement: Requirement
    soft: bool = False


@dataclass(frozen=True)
class SteerSpec:
    """A method, the weights of named rewards, principles and requirements."""

    method: Method | None = None
    weights: Mapping[str, float] = field(default_factory=dict)
    principles: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    comparisons: tuple[NamedThreshold, ...] = ()

    @classmethod
    def parse(cls, data: object, soft: bool = False, kinds: Mapping[str, RequirementKind] = REQUIREMENT_KINDS) -> Self:
        """Check a description. With `soft`, the requirements that have keys of their own count as rewards."""
        given = read_steer(data)
        rules = [Rule(key, each, soft) for key in kinds if key in given for each in kinds[key].requirements(given[key])]
        required = given.get("require", [])
        rules += [Rule("require", as_requirement(each)) for each in required if not isinstance(each, str)]
        return cls(
            as_method(given["method"]) if "method" in given else None,
            _weights(given.get("weights", {})),
            _principles(given.get("principles", [])),
            tuple(rules),
            tuple(_threshold(each) for each in required if isinstance(each, str)),
        )

    @property
    def requirements(self) -> list[Requirement]:
        """The hard requirements, but for the thresholds on named rewards."""
        return [rule.requirement for rule in self.rules if not rule.soft]

    @property
    def has_requirements(self) -> bool:
        """Whether an answer could be withheld."""
        return bool(self.requirements or self.comparisons)

    @property
    def has_rewards(self) -> bool:
        """Whether an answer gets a reward."""
        return any(self.weights.values()) or bool(self.principles) or any(rule.soft for rule in self.rules)

    def added_to(self, base: Self, replacing: bool = False) -> "SteerSpec":
        """Both together. Our method and weights win, and with `replacing` so do the requirements that do not add."""
        own = {rule.key for rule in self.rules} if replacing else set()
        replaced = {key for key, kind in REQUIREMENT_KINDS.items() if key in own and not kind.adds}
        return SteerSpec(
            self.method or base.method,
            {**base.weights, **self.weights},
            base.principles + self.principles,
            (*(rule for rule in base.rules if rule.key not in replaced), *self.rules),
            base.comparisons + self.comparisons,
        )

    def check_names(self, rewards: Collection[str]) -> None:
        """Refuse a name that is not one of `rewards`."""
        for name in (*self.weights, *(each.reward for each in self.comparisons)):
            if name not in rewards:
                known = ", ".join(rewards) or "none"
                raise InputError(f"There is no reward named {name!r:.200}. The rewards are: {known}.")

    def options(self, rewards: Mapping[str, Reward], judge: object = None) -> dict[str, Any]:
        """The keywords of `Steerer.generate` that say the same."""
        self.check_names(rewards)
        terms: list[Reward] = [weight * rewards[name] for name, weight in self.weights.items() if weight]
        terms += [Judge(principle, model=judge) for principle in self.principles]
        terms += [rule.requirement for rule in self.rules if rule.soft]
        thresholds = [Comparison(rewards[name], sign, limit) for name, sign, limit in self.comparisons]
        reward = sum(terms, WeightedSum({})) if terms else None
        return {"method": self.method, "reward": reward, "require": [*self.requirements, *thresholds]}


def read_steer(data: object) -> dict[str, Any]:
    """The keys that a description sets, each value as its setting's kind."""
    if not isinstance(data, Mapping):
        raise InputError('steer must be an object, as in {"method": "darwin", "max_words": 40}.')
    given = read_settings(data, STEER_SETTINGS, "steer")
    typed = [key for key in keys_in_form(Form.PHRASES) if isinstance(data.get(key), str)]
    typed += [key for key in keys_in_form(Form.LABELS) if len(given.get(key, [])) == 1]
    for key in typed:
        given[key] = split_words(given[key][0])
        if not given[key]:
            raise InputError(f"{key} needs at least one word.")
    return given


def _weights(value: object) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise InputError('weights must map reward names to numbers, as in {"helpful": 1}.')
    weights = {name: weight for name, weight in value.items() if weight is not None}
    for name, weight in weights.items():
        check_number(f"The weight of {name!r:.200}", weight, -MAX_WEIGHT, MAX_WEIGHT)
    return weights


def _principles(texts: list[str]) -> tuple[str, ...]:
    if len(texts) > MAX_PRINCIPLES or not all(check_text("A principle", text).strip() for text in texts):
        raise InputError(f"A request takes at most {MAX_PRINCIPLES} principles, and none may be empty.")
    return tuple(texts)


def _threshold(text: str) -> NamedThreshold:
    if not (match := _THRESHOLD.fullmatch(text.strip())):
        raise InputError(f"Cannot read the threshold {text[:80]!r}: write it like 'NAME<0.2', in quotes in a shell.")
    return NamedThreshold(match[1].strip(), match[2], float(match[3]))
