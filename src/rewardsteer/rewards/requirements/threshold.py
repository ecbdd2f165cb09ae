"""The requirements that a user writes as a comparison or as a function."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Comparison, Context, Function, Response, Reward
from rewardsteer.rewards.requirements.base import Requirement

RequirementLike = Requirement | Comparison | Callable[..., Any]


class Threshold(Requirement):
    """A reward's score passes a limit. It scores less the further away that is."""

    judges_prefixes = True

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.name = comparison.name
        self.forbids = comparison.is_cap
        self.needed_columns = comparison.reward.needed_columns

    def check_request(self, context: Context) -> None:
        self.comparison.reward.check_request(context)

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        scores = await self.comparison.scores(responses, context)
        limit = self.comparison.limit
        return [1.0 if self.comparison.allows(score) else math.exp(-abs(score - limit)) / 2 for score in scores]

    def contradicts(self, other: Requirement) -> str | None:
        own = self.comparison
        low, high = own.reward.bounds
        if not own.allows(low if own.is_cap else high):
            return f"{self.name} can never hold, as its scores run from {low:g} to {high:g}: change it."
        if not isinstance(other, Threshold) or other.comparison.reward is not own.reward:
            return None
        theirs = other.comparison
        if own.is_cap != theirs.is_cap and not (own.allows(theirs.limit) and theirs.allows(own.limit)):
            return f"{self.name} contradicts {other.name}: change one of them."
        return None


class Predicate(Requirement):
    """A function returns something true."""

    reads_finished = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = Function(function)
        self.name = self._function.name
        self.needed_columns = self._function.needed_columns

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        verdicts = await self._function.evaluate(responses, context)
        if any(isinstance(verdict, Real) and not isinstance(verdict, Integral) for verdict in verdicts):
            raise TypeError("it gave a score, not True or False: require a threshold, as in Function(f) > 0.5")
        return [float(bool(verdict)) for verdict in verdicts]


def as_requirement(requirement: object) -> Requirement:
    """A requirement from whatever a user may pass as one."""
    if isinstance(requirement, Requirement):
        return requirement
    if isinstance(requirement, Comparison):
        return Threshold(requirement)
    if isinstance(requirement, Reward):
        raise InputError(f"{requirement.name} is a score: to require it, compare it with a number, as in reward < 0.2.")
    if not callable(requirement) or isinstance(requirement, type):
        raise InputError(
            f"A requirement must be like Keywords([...]), reward < 0.2 or a function, not {requirement!r}."
        )
    return Predicate(requirement)
