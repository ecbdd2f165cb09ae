"""The reward interface, and weighted sums of rewards."""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat, Union

from rewardsteer.backends.base import Backend, Encoded
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation, Prompt, check_text
from rewardsteer.core.lease import CacheLease
from rewardsteer.errors import InputError, RewardError, SteerError, check_number, summary

if TYPE_CHECKING:
    from rewardsteer.rewards.requirements.base import Threshold

RewardLike = Union["Reward", Callable[[Any, str], float]]


class Response(NamedTuple):
    text: str
    finished: bool = True

    def digest(self, with_state: bool) -> bytes:
        """A search can score thousands of long texts, so it remembers them by this."""
        return hashlib.blake2b(self.text.encode(), digest_size=16, salt=bytes([with_state and self.finished])).digest()


@dataclass(frozen=True)
class Context:
    """What a reward may know about the search that asks."""

    conversation: Conversation
    lease: CacheLease
    policy: Backend | None = None
    high_is_bad: bool | None = None  # None outside a search
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set of things to tell the user
    known: dict[tuple["Reward", bool | None], dict[bytes, float]] = field(default_factory=dict)
    windows: dict["Reward", dict[Encoded, float]] = field(default_factory=dict)  # of texts too long to read at once


class Reward:
    """Scores responses; higher is better. Subclasses write `evaluate`. Rewards combine with +, -, * and /."""

    name = "reward"
    bounds = (-math.inf, math.inf)  # DeAL skips the candidates that could not win even with the best score.
    is_preference = True  # judges whole answers, as opposed to detecting one thing in them
    reads_finished = True  # If not, a text that was scored unfinished need not be scored again.

    async def evaluate(self, responses: Sequence[Response], context: Context) -> Sequence[float]:
        raise NotImplementedError

    async def checked(self, responses: Sequence[Response], context: Context) -> list[float]:
        """`evaluate`, once for each text of a search. Whatever goes wrong becomes an error that names this reward."""
        known = context.known.setdefault((self, context.high_is_bad), {})
        keys = [response.digest(self.reads_finished) for response in responses]
        new = {key: response for key, response in zip(keys, responses, strict=True) if key not in known}
        try:
            scores = list(await self.evaluate(list(new.values()), context)) if new else []
        except SteerError:
            raise
        except Exception as error:
            raise RewardError(f"The reward {self.name} failed with {summary(error)}") from error
        if len(scores) != len(new):
            raise RewardError(f"The reward {self.name} gave {len(scores)} scores for {len(new)} responses.")
        known.update(zip(new, map(self._as_number, scores), strict=True))
        return [known[key] for key in keys]

    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[float]:
        if isinstance(responses, str):
            raise InputError("responses must be a list of texts: put the one response in brackets.")
        conversation = Conversation.parse(prompt)
        texts = [conversation.prefill + check_text("A response", text) for text in responses]
        return event_loop.run(self.score_in(conversation, texts))

    async def score_in(self, conversation: Conversation, texts: Sequence[str]) -> list[float]:
        """Of whole answers, outside a search."""
        with CacheLease() as lease:
            return await self.checked([Response(text) for text in texts], Context(conversation, lease))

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
        if not self.bounds[0] <= number <= self.bounds[1]:
            raise RewardError(f"The reward {self.name} gave {number}, outside its bounds {self.bounds}: widen them.")
        return number

    def __add__(self, other: RewardLike | int) -> "WeightedSum":
        terms = dict(self.terms)
        for reward, weight in ({} if other == 0 else as_reward(other).terms).items():  # sum() starts from 0.
            terms[reward] = terms.get(reward, 0.0) + weight
        return WeightedSum(terms)

    __radd__ = __add__

    def __mul__(self, factor: float) -> "WeightedSum":
        factor = float(factor) if isinstance(factor, Real) else factor
        check_number("A reward's weight", factor)
        return WeightedSum({reward: factor * weight for reward, weight in self.terms.items()})

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "WeightedSum":
        return self * (1 / divisor)

    def __neg__(self) -> "WeightedSum":
        return self * -1

    def __sub__(self, other: RewardLike) -> "WeightedSum":
        return self + -as_reward(other)

    def __rsub__(self, other: RewardLike) -> "WeightedSum":
        return as_reward(other) + -self

    def __lt__(self, limit: float) -> "Threshold":
        return self._threshold("<", limit)

    def __le__(self, limit: float) -> "Threshold":
        return self._threshold("<=", limit)

    def __gt__(self, limit: float) -> "Threshold":
        return self._threshold(">", limit)

    def __ge__(self, limit: float) -> "Threshold":
        return self._threshold(">=", limit)

    def _threshold(self, comparison: str, limit: float) -> "Threshold":
        from rewardsteer.rewards.requirements.base import Threshold

        return Threshold(self, comparison, limit)

    def __repr__(self) -> str:
        return self.name


class WeightedSum(Reward):
    def __init__(self, terms: dict[Reward, float]) -> None:
        self._terms = terms
        self.is_preference = any(reward.is_preference for reward in terms)
        # Summed as scores are, so that rounding cannot take a score past its bound.
        ends = [reward.bounds[:: 1 if weight > 0 else -1] if weight else (0, 0) for reward, weight in terms.items()]
        self.bounds = (self.total([low for low, _ in ends]), self.total([high for _, high in ends]))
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
        return list(zip(*await event_loop.together(*calls), strict=True))

    def total(self, parts: Sequence[float]) -> float:
        return sum(weight * part for weight, part in zip(self._terms.values(), parts, strict=True))

    async def explain(self, responses: Sequence[Response], context: Context) -> list[tuple[float, dict[str, float]]]:
        """For each response, its total and its unweighted parts by name."""
        names: list[str] = []
        for reward in self._terms:
            numbered = (reward.name if number == 1 else f"{reward.name}#{number}" for number in itertools.count(1))
            names.append(next(name for name in numbered if name not in names))
        return [(self.total(own), dict(zip(names, own, strict=True))) for own in await self.parts(responses, context)]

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
