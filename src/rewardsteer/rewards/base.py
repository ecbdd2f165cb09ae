"""The reward interface, and what its operators make: weighted sums, comparisons, and rewards from functions."""

import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, Self, SupportsFloat, Union

from rewardsteer.backends.base import Encoded, Policy
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation, Prompt, check_text
from rewardsteer.core.lease import CacheLease
from rewardsteer.errors import InputError, RewardError, SteerError, check_number, summary
from rewardsteer.rewards.user_function import UserFunction

RewardLike = Union["Reward", Callable[..., Any]]

SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Response(NamedTuple):
    """The text of an answer, or of the start of one."""

    text: str
    finished: bool = True

    def digest(self, with_state: bool) -> bytes:
        """A short key for it, since a search can score thousands of long texts."""
        return hashlib.blake2b(self.text.encode(), digest_size=16, salt=bytes([with_state and self.finished])).digest()


@dataclass(frozen=True)
class Context:
    """What a reward may know about the search that asks, and what that search has already scored."""

    conversation: Conversation
    lease: CacheLease
    policy: Policy | None = None
    high_is_bad: bool | None = None  # None outside a search
    thresholded: bool = False  # The score must pass a limit, so a detector also reads each passage by itself.
    columns: Mapping[str, Any] = field(default_factory=dict)  # of the row that the prompt came from
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set of things to tell the user
    known: dict[tuple["Reward", bool | None, bool], dict[bytes, float]] = field(default_factory=dict)
    windows: dict["Reward", dict[Encoded, float]] = field(default_factory=dict)  # of texts too long to read at once


class Reward:
    """A score for responses, where higher is better. Subclasses write `evaluate`.

    Rewards combine with +, -, * and /. Comparing one with a number makes a requirement.
    """

    name = "reward"
    bounds = (-math.inf, math.inf)  # DeAL skips the candidates that could not win even with the best score.
    reads_finished = True  # If not, a text that was scored unfinished need not be scored again.
    needed_columns: tuple[str, ...] = ()  # It cannot score a prompt whose row lacks one of these.

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Rewards are keys by identity. `@dataclass` removes that hash from a subclass once the class has been made.
        if cls.__hash__ is not object.__hash__:
            cls.__hash__ = object.__hash__  # type: ignore[method-assign]
        return super().__new__(cls)

    async def evaluate(self, responses: Sequence[Response], context: Context) -> Sequence[float]:
        """One score for each response."""
        raise NotImplementedError

    def check_request(self, context: Context) -> None:
        """Raise an `InputError` if it cannot score this request's answers. This runs before any is generated."""
        if missing := [column for column in self.needed_columns if column not in context.columns]:
            present = f"only {', '.join(context.columns)}" if context.columns else "no columns"
            raise InputError(f"{self.name} takes the column {missing[0]!r}, and this prompt has {present}: add it.")

    async def checked(self, responses: Sequence[Response], context: Context) -> list[float]:
        """`evaluate`, once for each text of a search. Whatever goes wrong becomes an error that names this reward."""
        known = context.known.setdefault((self, context.high_is_bad, context.thresholded), {})
        keys = [response.digest(self.reads_finished or context.thresholded) for response in responses]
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

    def score(self, prompt: Prompt, responses: Sequence[str], columns: Mapping[str, Any] | None = None) -> list[float]:
        """The score of each whole response to `prompt`. `columns` go to the functions that name them."""
        return event_loop.run(self._score_answers(Conversation.parse(prompt), responses, columns))

    async def ascore(
        self, prompt: Prompt, responses: Sequence[str], columns: Mapping[str, Any] | None = None
    ) -> list[float]:
        """`score`, for async code."""
        return await event_loop.arun(self._score_answers(Conversation.parse(prompt), responses, columns))

    async def _score_answers(
        self, conversation: Conversation, responses: Sequence[str], columns: Mapping[str, Any] | None
    ) -> list[float]:
        answers = whole_answers(conversation, responses)
        with CacheLease() as lease:
            return await self.checked(answers, Context(conversation, lease, columns=columns or {}))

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

    def __lt__(self, limit: float) -> "Comparison":
        return self._compared("<", limit)

    def __le__(self, limit: float) -> "Comparison":
        return self._compared("<=", limit)

    def __gt__(self, limit: float) -> "Comparison":
        return self._compared(">", limit)

    def __ge__(self, limit: float) -> "Comparison":
        return self._compared(">=", limit)

    def _compared(self, sign: str, limit: float) -> "Comparison":
        return Comparison(self, sign, float(limit) if isinstance(limit, Real) else limit)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Comparison:
    """What `reward < 0.2` makes: a limit on a reward's score, to pass as a requirement."""

    reward: Reward
    sign: str
    limit: float

    def __post_init__(self) -> None:
        check_number("A threshold", self.limit)

    @property
    def name(self) -> str:
        """The comparison as it is written."""
        return f"{self.reward.name} {self.sign} {self.limit:g}"

    @property
    def is_cap(self) -> bool:
        """Whether the score must stay below the limit."""
        return self.sign.startswith("<")

    def allows(self, score: float) -> bool:
        """Whether `score` is on the right side of the limit."""
        return bool(SIGNS[self.sign](score, self.limit))

    async def scores(self, responses: Sequence[Response], context: Context) -> list[float]:
        """The scores to hold against the limit: for a detector, that of each response's worst passage."""
        return await self.reward.checked(responses, replace(context, high_is_bad=self.is_cap, thresholded=True))

    def __bool__(self) -> bool:
        raise InputError("A threshold cannot be chained or tested: write a range as two, [0.1 < r, r < 0.9].")


class WeightedSum(Reward):
    """Rewards added up, each times its weight."""

    def __init__(self, terms: dict[Reward, float]) -> None:
        self._terms = terms
        self.needed_columns = tuple(dict.fromkeys(column for reward in terms for column in reward.needed_columns))
        # Summed as scores are, so that rounding cannot take a score past its bound.
        ends = [reward.bounds[:: 1 if weight > 0 else -1] if weight else (0, 0) for reward, weight in terms.items()]
        self.bounds = (self.total([low for low, _ in ends]), self.total([high for _, high in ends]))
        self.name = " + ".join(f"{weight:g} * {reward.name}" for reward, weight in terms.items()).replace("+ -", "- ")

    @property
    def terms(self) -> dict[Reward, float]:
        return self._terms

    def check_request(self, context: Context) -> None:
        for reward in self._terms:
            reward.check_request(context)

    async def parts(self, responses: Sequence[Response], context: Context) -> list[tuple[float, ...]]:
        """For each response, the unweighted score of each term."""
        calls = [
            reward.checked(responses, replace(context, high_is_bad=(weight < 0) != bool(context.high_is_bad)))
            for reward, weight in self._terms.items()
        ]
        return list(zip(*await event_loop.together(*calls), strict=True))

    def total(self, parts: Sequence[float]) -> float:
        """The weighted sum of one response's `parts`."""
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


class Function(Reward):
    """A Python function as a reward. It may be async.

    `function(prompt, response)` gets the prompt as it was given: text, or a list of messages. Further parameters get
    the row's columns of the same names. With `batch`, it takes a list of responses and returns a list of scores.
    `bounds` are its lowest and highest score.
    """

    reads_finished = False

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        bounds: tuple[float, float] = Reward.bounds,
        batch: bool = False,
        name: str | None = None,
    ) -> None:
        if not (isinstance(bounds, tuple | list) and len(bounds) == 2 and all(isinstance(end, Real) for end in bounds)):
            raise InputError(f"bounds must be a pair of numbers such as (0, 1), not {bounds!r}.")
        if not bounds[0] <= bounds[1]:
            raise InputError(f"bounds must have the lowest score first, not {bounds!r}.")
        self._function = UserFunction(function, batch)
        self.bounds = (float(bounds[0]), float(bounds[1]))
        self.name = name or self._function.name
        self.needed_columns = self._function.needed_columns

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[Any]:
        self.check_request(context)
        texts = [response.text for response in responses]
        return await self._function(context.conversation.prompt, texts, context.columns)


def as_reward(reward: object) -> Reward:
    """A reward from whatever a user may pass as one."""
    if isinstance(reward, Reward):
        return reward
    if isinstance(reward, str):
        raise InputError(f"A reward cannot be a name: load it with RewardModel({reward!r}).")
    if isinstance(reward, Comparison):
        raise InputError(f"{reward.name} is a requirement, not a score: pass it as require=.")
    if not callable(reward) or isinstance(reward, type):
        raise InputError(f"A reward must be a RewardModel or a function f(prompt, response) -> float, not {reward!r}.")
    return Function(reward)


def whole_answers(conversation: Conversation, responses: Sequence[str]) -> list[Response]:
    """A user's responses as whole answers, each after the conversation's given start."""
    if isinstance(responses, str):
        raise InputError("responses must be a list of texts: put the one response in brackets.")
    return [Response(conversation.prefill + check_text("A response", text)) for text in responses]
