"""Requirements that are regular expressions."""

import asyncio
import math
from contextlib import suppress

import regex

from rewardsteer.core.conversation import Conversation, check_text
from rewardsteer.core.escapes import spellings
from rewardsteer.core.token_filter import AnswerLimits, TokenFilter
from rewardsteer.errors import InputError, ModelError, RewardError
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.requirements.base import Constraint
from rewardsteer.rewards.requirements.choice import ask_for_one_of
from rewardsteer.rewards.requirements.structure.answer_filter import backend_of
from rewardsteer.rewards.requirements.structure.choice_filter import ChoiceFilter
from rewardsteer.rewards.requirements.structure.regex_filter import RegexFilter, syntax_of
from rewardsteer.rewards.requirements.structure.regex_syntax import (
    ANYTHING,
    Alternative,
    alternatives_of,
    either,
    joined,
)
from rewardsteer.tokenization.chat import EncodedPrompt

MAX_PATTERN = 10_000
MAX_REPEATS = 100_000


class PatternConstraint(Constraint):
    """A constraint that is a pattern in the syntax of Python's `regex` module."""

    match_seconds = 1.0

    def __init__(self, pattern: str) -> None:
        if len(check_text("The pattern", pattern)) > MAX_PATTERN:
            raise InputError(f"The pattern has more than {MAX_PATTERN:,} characters: shorten it.")
        if _repeats(pattern) > MAX_REPEATS:
            raise InputError(f"The pattern repeats something more than {MAX_REPEATS:,} times: lower the count.")
        self.pattern = pattern
        try:
            self._compiled = regex.compile(pattern)
        except Exception as error:  # Flags that clash, for one, raise ValueError or KeyError.
            raise InputError(f"The pattern {pattern[:60]!r} is not a regular expression: {error}.") from None

    def _search(self, text: str, partial: bool) -> "regex.Match[str] | None":
        """The first match. With `partial`, one that more text could complete counts too."""
        try:
            return self._compiled.search(text, partial=partial, timeout=self.match_seconds, concurrent=True)
        except TimeoutError:
            raise RewardError("The pattern took over a second on one answer: remove its nested repeats.") from None


class Regex(PatternConstraint):
    """The pattern is found somewhere in the answer. Anchor it with ^ and $ to describe the whole answer.

    As a reward it is 1 once the pattern is found, and a half while more text could still make it so.
    """

    name = "regex"

    def __init__(self, pattern: str) -> None:
        super().__init__(pattern)
        self._alternatives = alternatives_of(pattern)
        ways = self._alternatives
        self._labels = _labels(ways)
        self.server_instruction = f"Your answer must match the regular expression `{pattern}`."
        # More text cannot undo a match that anything may follow.
        self.judges_prefixes = bool(ways) and all(way.rest == ANYTHING for way in ways)
        self.fixes_form = not ways or any(ANYTHING not in way.rest for way in ways)
        self.filters_last = any(way.is_open_at_start and ANYTHING in way.rest for way in ways)

    def instruction(self, conversation: Conversation) -> str | None:
        """Nothing, where the filter will write a given opening or footer: told of those, small models echo the hint."""
        if self._labels:
            return ask_for_one_of(self._labels)
        if len(self._alternatives) == 1 and not self.filters_last and _is_fixed_text(self._alternatives[0]):
            return None
        return self.server_instruction

    async def token_filter(self, prompt: EncodedPrompt, limits: AnswerLimits, context: Context) -> TokenFilter | None:
        return await asyncio.to_thread(self._filter, prompt, limits, context) if self._alternatives else None

    def measure(self, response: Response) -> float:
        return 1.0 if self._search(response.text, partial=False) else 0.0 if self.rules_out(response.text) else 0.5

    def rules_out(self, text: str) -> bool:
        return not self._search(text, partial=True)

    def _filter(self, prompt: EncodedPrompt, limits: AnswerLimits, context: Context) -> TokenFilter | None:
        """None if llguidance cannot express the pattern after all, so that answers are only checked."""
        if any(label.startswith(prompt.prefill) for label in self._labels):
            return ChoiceFilter(self._labels, prompt, limits, context)
        syntax = syntax_of(self._alternatives)
        with suppress(ModelError):
            if not syntax.problem() and syntax.after(prompt.prefill):
                return RegexFilter(self._alternatives, backend_of(context).chat, prompt, limits)
        return None


class BannedPattern(PatternConstraint):
    """The pattern is found nowhere in the answer. As a reward it is 1 without a match, and 0 with one."""

    name = "banned_pattern"
    forbids = True

    def __init__(self, pattern: str) -> None:
        super().__init__(pattern)
        if self._search("", partial=False) and self._search("a", partial=False):
            raise InputError(f"The banned pattern {pattern[:60]!r} matches empty text: write + where it has * or ?.")

    def measure(self, response: Response) -> float:
        return float(self.first_breach(response) is None)

    def rules_out(self, text: str) -> bool:
        return self.first_breach(Response(text, finished=False)) is not None

    def first_breach(self, response: Response) -> int | None:
        """The offset of the first match. One at the very end of unfinished text is none yet, since it may change."""
        starts = (
            way.origin(match.start())
            for way in spellings(response.text)
            if (match := self._search(way.text, partial=False)) and (response.finished or match.end() < len(way.text))
        )
        return min(starts, default=None)

    def may_show(self, start: str) -> bool:
        """Not while a match could begin in `start` and go on past it. Whitespace follows any but a wide full stop."""
        followers = " \n\t" if regex.match(r"(?r)[\u3002\uff01\uff1f]\W*\Z", start) is None else [""]
        matches = (self._search(start + follower, partial=True) for follower in followers)
        return all(match is None or match.start() >= len(start) for match in matches)


def _labels(alternatives: list[Alternative]) -> tuple[str, ...]:
    """All the answers that match, if they are a few lines of text."""
    if not alternatives or any(way.rest for way in alternatives):
        return ()
    texts = either([joined(way.pieces) for way in alternatives]).texts or ()
    return tuple(dict.fromkeys(texts)) if all(text and text == text.strip() for text in texts) else ()


def _is_fixed_text(way: Alternative) -> bool:
    """Whether it asks for nothing but given text, around which the model may write what it likes."""
    return all(len(piece.texts or ()) == 1 or not piece.tight for piece in way.pieces)


def _repeats(pattern: str) -> int:
    """An upper bound on how far compiling unrolls the pattern, which no timeout covers. Only groups can nest."""
    counts = [(bool(group), int(count)) for group, count in regex.findall(r"(\)\s*)?\{\s*(\d{1,99})", pattern)]
    largest = max((count for of_group, count in counts if not of_group), default=1)
    return max(largest, 1) * math.prod(max(count, 1) for of_group, count in counts if of_group)
