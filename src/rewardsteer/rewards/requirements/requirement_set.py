"""All the requirements of one request, as the search asks about them."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from rewardsteer.core.conversation import Conversation
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.token_filter import AnswerLimits
from rewardsteer.errors import InputError, RewardError
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.requirements.base import Constraint, Requirement
from rewardsteer.rewards.requirements.phrases import Phrase
from rewardsteer.tokenization.tokenizer import Tokenizer

MAX_REQUIREMENTS = 64


class Requirements:
    """Requirements that do not contradict each other, or the given start of the answer.

    A reader may get the answer without that start, so whatever forbids something holds for the rest by itself too.
    """

    def __init__(self, items: Sequence[Requirement] = (), prefill: str = "") -> None:
        if len(items) > MAX_REQUIREMENTS:
            raise InputError(f"A request takes at most {MAX_REQUIREMENTS} requirements, not {len(items)}.")
        self.items = tuple(items)
        self.constraints = [each for each in items if isinstance(each, Constraint)]
        self.are_constraints = len(self.constraints) == len(items)
        self.need_ending = any(each.needs_ending for each in items)
        self.fix_form = any(each.fixes_form for each in items)
        self.can_breach = any(each.forbids for each in self.constraints)
        self.judge_prefixes = all(each.judges_prefixes for each in items)
        self._given = len(prefill.rstrip())  # Templates trim it.
        self._refuse_contradictions(prefill)

    def __bool__(self) -> bool:
        return bool(self.items)

    def hint(self, conversation: Conversation, rephrased: bool) -> str:
        """The sentences that ask the policy to meet them, with those about length last."""
        ordered = sorted(self.items, key=lambda each: each.limits_length)
        said = (
            each.rephrased_instruction(conversation) if rephrased else each.instruction(conversation)
            for each in ordered
        )
        return " ".join(dict.fromkeys(filter(None, said)))

    def answer_limits(self, sampling: SamplingParams, room: int) -> AnswerLimits:
        """All that bounds an answer with `room` for so many tokens, for a token filter to keep within."""
        overrun = self.overrun if any(each.limits_length for each in self.items) else None
        return AnswerLimits(room, sampling.min_tokens, sampling.stop, overrun, self.meet_constraints)

    def forbidden_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """What need never be sampled. A keyword may be spelt with such a token, as "catnip" is with "cat"."""
        forbidden = frozenset[int]().union(*(each.forbidden_tokens(tokenizer) for each in self.constraints))
        spellings = [text for phrase in self.missing("") for text in phrase.spellings()] if forbidden else []
        return forbidden.difference(*(tokenizer.encode_continuation(f" {text}") for text in spellings))

    def missing(self, text: str) -> list[Phrase]:
        """The phrases that `text` must still get."""
        return [phrase for each in self.constraints for phrase in each.missing(text)]

    def overrun(self, text: str) -> bool:
        """Whether `text` is past a length limit."""
        return any(each.overruns(text) for each in self.constraints)

    def leave_room(self, text: str, missing: Sequence[Phrase]) -> bool:
        """Whether the length limits might let `text` take the `missing` phrases, which may overlap."""
        return not self.overrun(" ".join([text, *_fewest_words(text, missing)]).strip())

    def rule_out(self, text: str) -> bool:
        """Whether no continuation of the unfinished `text` can meet the constraints."""
        return any(each.rules_out(text[start:]) for each in self.constraints for start in self._starts(each))

    def first_breach(self, response: Response) -> int | None:
        """The offset at which the first forbidden thing in `response` begins."""
        offsets = (
            start + offset
            for each in self.constraints
            for start in self._starts(each)
            if (offset := each.first_breach(Response(response.text[start:], response.finished))) is not None
        )
        return min(offsets, default=None)

    def is_misspelling(self, word: str) -> bool:
        """Whether `word` is a forbidden one misspelt."""
        return any(each.is_misspelling(word) for each in self.constraints)

    def meet_constraints(self, text: str) -> bool:
        """Whether the finished `text` meets all that can be checked without a model or a user's function."""
        return all(
            each.measure(Response(text[start:])) == 1 for each in self.constraints for start in self._starts(each)
        )

    def may_show(self, start: str) -> bool:
        """Whether the quick checks let a stream show this start of an answer."""
        return all(each.may_show(start) for each in self.items) and self.meet_constraints(start)

    async def pass_start(self, start: str, context: Context) -> bool:
        """Whether the models and functions let a stream show this start of an answer."""
        slow = (each for each in self.items if not isinstance(each, Constraint))
        try:
            return all([await self._scores(each, [Response(start, False)], context) == [1] for each in slow])
        except RewardError:  # Only the final text's errors count, or streaming would change the outcome.
            return False

    async def shortfalls(self, responses: Sequence[Response], context: Context) -> list[float]:
        """0 for a response that meets them all; each one that it misses adds up to 1."""
        scores = [await self._scores(each, responses, context) for each in self.items]
        return [sum(1 - own[index] for own in scores) for index in range(len(responses))]

    async def failed(self, text: str, context: Context) -> list[Requirement]:
        """Those that the finished `text` does not meet."""
        return [each for each in self.items if await self._scores(each, [Response(text)], context) != [1]]

    async def unmet(self, text: str, context: Context) -> list[str]:
        """A name for each of those that the finished `text` does not meet."""
        return [each.failure(text) for each in await self.failed(text, context)]

    def parse(self, text: str) -> Any:
        """The first value that any of them reads from a text that meets them."""
        return next((value for each in self.items if (value := each.parse(text)) is not None), None)

    def _starts(self, requirement: Requirement) -> Iterator[int]:
        """The offsets from which a text must meet `requirement`."""
        yield 0
        if requirement.forbids and self._given:
            yield self._given

    async def _scores(self, requirement: Requirement, responses: Sequence[Response], context: Context) -> list[float]:
        parts = [
            await requirement.checked([Response(text[start:], finished) for text, finished in responses], context)
            for start in self._starts(requirement)
        ]
        scores = [min(own) for own in zip(*parts, strict=True)]
        if not requirement.fixes_form:
            return scores
        # A start that can still take the form is as good as any, or a search would race to the shortest text.
        return [score if each.finished else float(score > 0) for score, each in zip(scores, responses, strict=True)]

    def _refuse_contradictions(self, prefill: str) -> None:
        for each in self.constraints:
            if each.rules_out(prefill):
                raise InputError(f"The given start of the answer already breaks {each.name}: change one of them.")
        for one, other in product(self.items, repeat=2):
            if reason := one.contradicts(other):
                raise InputError(reason)
        least = " ".join([*prefill.split()[:-1], *_fewest_words(prefill, self.missing(prefill))])
        for each in self.constraints:
            if each.overruns(least):
                raise InputError(f"The keywords alone are too long for {each.failure(least)}: raise that limit.")


def _fewest_words(text: str, phrases: Sequence[Phrase]) -> list[str]:
    """The distinct words of `phrases`, less those with which `text` has begun one."""
    return list(dict.fromkeys(word.casefold() for phrase in phrases for word in rest_of(phrase, text).split()))


def rest_of(phrase: Phrase, text: str) -> str:
    """The words of `phrase` that must follow `text`, whose last words may be the first of it."""
    words = phrase.text.split()
    last = text.casefold().rsplit(maxsplit=len(words))
    begun = (count for count in range(1, len(words)) if last[-count:] == phrase.text.casefold().split()[:count])
    return " ".join(words[max(begun, default=0) :])
