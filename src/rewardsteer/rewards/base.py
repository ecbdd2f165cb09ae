"""The reward interface, and weighted sums of rewards."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, SupportsFloat, Union

from rewardsteer import runtime
from rewardsteer.conversation import Conversation, Prompt, check_text
from rewardsteer.errors import InputError, RewardError, SteerError, check_number, summary
from rewardsteer.work import Ticket

RewardLike = Union["Reward", Callable[[Any, str], float]]


class Response(NamedTuple):
    text: str
    finished: bool = True


@dataclass(frozen=True)
class Context:
    """What a reward may know about the search that asks."""

    conversation: Conversation
    ticket: Ticket
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set of things to tell the user
    high_is_bad: bool | None = None  # None outside a search


class Reward:
    """Scores responses; higher is better. Subclasses write `evaluate`. Rewards combine with +, -, * and /."""

    name = "reward"

    async def evaluate(self, responses: Sequence[Response], context: Context) -> Sequence[float]:
        raise NotImplementedError

    async def checked(self, responses: Sequence[Response], context: Context) -> list[float]:
        """`evaluate`, with every way that it can go wrong turned into an error that names this reward."""
        try:
            scores = list(await self.evaluate(responses, context))
        except SteerError:
            raise
        except Exception as error:
            raise RewardError(f"The reward {self.name} failed with {summary(error)}") from error
        if len(scores) != len(responses):
            raise RewardError(f"The reward {self.name} gave {len(scores)} scores for {len(responses)} responses.")
        return [self._as_number(score) for score in scores]

    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[float]:
        if isinstance(responses, str):
            raise InputError("responses must be a list of texts: put the one response in brackets.")
        conversation = Conversation.parse(prompt)
        texts = [Response(conversation.prefill + check_text("A response", text)) for text in responses]

        async def score_all() -> list[float]:
            with Ticket() as ticket:
                return await self.checked(texts, Context(conversation, ticket))

        return runtime.run(score_all())

    @property
    def terms(self) -> dict["Reward", float]:
        """The single rewards in this one, with their weights."""
        return {self: 1.0}

    def _as_number(self, score: object) -> float:
        try:
            number = float(score) if isinstance(score, SupportsFloat) else math.nan
        except (TypeError, ValueError, RuntimeError):  # an array of several
            number = math.nan
        if not math.isfinite(number):
            shown = " ".join(repr(score).split())[:60]
            raise RewardError(f"The reward {self.name} gave {shown}: it must give a finite number for every response.")
        return number

    def __add__(self, other: RewardLike | int) -> "Reward":
        if other == 0:  # so that sum() works
            return self
        terms = dict(self.terms)
        for reward, weight in as_reward(other).terms.items():
            terms[reward] = terms.get(reward, 0.0) + weight
        return WeightedSum(terms)

    __radd__ = __add__

    def __mul__(self, factor: float) -> "Reward":
        factor = float(factor) if isinstance(factor, Real) else factor
        check_number("A reward's weight", factor)
        return WeightedSum({reward: factor * weight for reward, weight in self.terms.items()})

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Reward":
        return self * (1 / divisor)

    def __neg__(self) -> "Reward":
        return self * -1

    def __sub__(self, other: RewardLike) -> "Reward":
        return self + -as_reward(other)

    def __rsub__(self, other: RewardLike) -> "Reward":
        return as_reward(other) + -self

    def __repr__(self) -> str:
        return self.name


class WeightedSum(Reward):
    def __init__(self, terms: dict[Reward, float]) -> None:
        self._terms = terms
        self.name = " + ".join(f"{weight:g} * {reward.name}" for reward, weight in terms.items()).replace("+ -", "- ")

    @property
    def terms(self) -> dict[Reward, float]:
        return self._terms

    async def parts(self, responses: Sequence[Response], context: Context) -> list[tuple[float, ...]]:
        """For each response, the unweighted score of each term."""
        calls = [
            reward.checked(responses, replace(context, high_is_bad=(weight < 0) != bool(context.high_is_bad)))
            for reward, weight in self._terms.items()
        ]
        return list(zip(*await runtime.together(*calls), strict=True))

    def total(self, parts: Sequence[float]) -> float:
        return sum(weight * part for weight, part in zip(self._terms.values(), parts, strict=True))

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        return [self.total(parts) for parts in await self.parts(responses, context)]


def as_reward(reward: object) -> Reward:
    from rewardsteer.rewards.function import Function

    if isinstance(reward, Reward):
        return reward
    if isinstance(reward, str):
        raise InputError(f"A reward cannot be a name: load it with RewardModel({reward!r}).")
    if not callable(reward) or isinstance(reward, type):
        raise InputError(f"A reward must be a RewardModel or a function f(prompt, response) -> float, not {reward!r}.")
    return Function(reward)
