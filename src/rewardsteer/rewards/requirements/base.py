"""Hard requirements: rewards from 0 to 1, where 1 means met."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from rewardsteer.errors import InputError, check_number
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.function import Function

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Requirement(Reward):
    """Scores below 1 say how near a response is, which guides the search."""

    bounds = (0.0, 1.0)
    is_preference = False
    judges_prefixes = False  # If the first sentences of an answer meet it, may a stream show them?


RequirementLike = Requirement | Callable[[Any, str], object]


class Threshold(Requirement):
    judges_prefixes = True

    def __init__(self, reward: Reward, comparison: str, limit: float) -> None:
        limit = float(limit) if isinstance(limit, Real) else limit
        check_number("A threshold", limit)
        self.reward, self.comparison, self.limit = reward, comparison, limit
        self.is_cap = comparison.startswith("<")
        self.name = f"{reward.name} {comparison} {limit:g}"

    def allows(self, score: float) -> bool:
        return bool(COMPARISONS[self.comparison](score, self.limit))

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        scores = await self.reward.checked(responses, replace(context, high_is_bad=self.is_cap))
        return [1.0 if self.allows(score) else math.exp(-abs(score - self.limit)) / 2 for score in scores]

    def __bool__(self) -> bool:
        raise InputError("A threshold cannot be chained or tested: write a range as two, [0.1 < r, r < 0.9].")


class Predicate(Requirement):
    reads_finished = False

    def __init__(self, function: Callable[[Any, str], object]) -> None:
        self._function = Function(function)
        self.name = self._function.name

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        verdicts = await self._function.evaluate(responses, context)
        if any(isinstance(verdict, Real) and not isinstance(verdict, Integral) for verdict in verdicts):
            raise TypeError("it gave a score, not True or False: require a threshold, as in Function(f) > 0.5")
        return [float(bool(verdict)) for verdict in verdicts]


def as_requirement(requirement: object) -> Requirement:
    if isinstance(requirement, Requirement):
        return requirement
    if isinstance(requirement, Reward):
        raise InputError(f"{requirement.name} is a score: to require it, compare it with a number, as in reward < 0.2.")
    if not callable(requirement) or isinstance(requirement, type):
        raise InputError(
            f"A requirement must be like Keywords([...]), reward < 0.2 or a function, not {requirement!r}."
        )
    return Predicate(requirement)
