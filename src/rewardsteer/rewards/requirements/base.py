"""Hard requirements: rewards from 0 to 1, where 1 means met."""

import asyncio
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from rewardsteer.core.conversation import Conversation
from rewardsteer.errors import InputError, check_number
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.function import Function
from rewardsteer.rewards.requirements.phrases import Phrase
from rewardsteer.tokenization.tokenizer import Tokenizer

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Requirement(Reward):
    """Something that an answer must be, or be withheld. It scores 1 when met, and lower scores say how near it is.

    A requirement describes itself to the search through the attributes and methods below, which are all optional.
    """

    bounds = (0.0, 1.0)
    is_preference = False
    judges_prefixes = False  # If the first sentences of an answer meet it, a stream may show them.
    forbids = False  # It keeps something out, so the text after a given start must also meet it by itself.
    needs_ending = False  # It is about the whole answer, so one that is cut short does not do.
    fixes_form = False  # It dictates the answer's form, so the answer need not read as prose.

    def instruction(self, conversation: Conversation) -> str | None:
        """A sentence that asks the policy to meet it. Rewards never see it."""
        return None

    def may_show(self, start: str) -> bool:
        """Whether a stream may show this start of an answer, given that the start meets it."""
        return self.judges_prefixes

    def failure(self, text: str) -> str:
        """How `result.unmet` names it, when `text` does not meet it."""
        return self.name

    def parse(self, text: str) -> Any:
        """The value for `result.parsed` of a text that meets it."""
        return None

    def contradicts(self, other: "Requirement") -> str | None:
        """Why no answer can meet both this and `other`, which may be itself."""
        return None


class Constraint(Requirement):
    """A requirement on the text itself, quick enough to check on every token. Subclasses write `measure`."""

    judges_prefixes = True

    def measure(self, response: Response) -> float:
        """The score of one response, from 0 to 1."""
        raise NotImplementedError

    def rules_out(self, text: str) -> bool:
        """Whether no continuation of the unfinished `text` can meet it."""
        return False

    def overruns(self, text: str) -> bool:
        """Whether `text` is too long for it, so that generation can stop."""
        return False

    def words_left(self, text: str) -> float:
        """At most how many more words may follow `text`."""
        return math.inf

    def first_breach(self, response: Response) -> int | None:
        """The offset at which the first forbidden thing begins. The search rewinds to there and draws again."""
        return None

    def missing(self, text: str) -> list[Phrase]:
        """The phrases that a repair must add to `text`."""
        return []

    def forbidden_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Tokens that break it wherever they stand."""
        return frozenset()

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        return await asyncio.to_thread(lambda: [self.measure(response) for response in responses])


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
