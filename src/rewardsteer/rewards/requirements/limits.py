"""Limits on an answer's length."""

from typing import ClassVar

from rewardsteer.core.conversation import Conversation
from rewardsteer.core.prose import count_sentences, count_words, ends_cleanly
from rewardsteer.errors import check_integer
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.base import Constraint

MAX_LIMIT = 1_000_000
# What to ask for, under a limit of up to so many words.
SENTENCES = ((25, "one short sentence"), (39, "one sentence"), (55, "two short sentences"), (80, "two sentences"))


class LengthLimit(Constraint):
    """At most `limit` of some unit. It scores 1 within the limit, and less the further past it."""

    unit: ClassVar[str]
    per_word: ClassVar[float]  # about how many of the unit go to one word
    needs_ending = True
    limits_length = True

    def __init__(self, limit: int) -> None:
        check_integer(f"The {self.unit} limit", limit, 1, MAX_LIMIT)
        self.limit = limit

    def count(self, text: str) -> int:
        """How many units `text` has."""
        raise NotImplementedError

    def measure(self, response: Response) -> float:
        count = self.count(response.text)
        return 1.0 if count <= self.limit else self.limit / count / 2

    def overruns(self, text: str) -> bool:
        return len(text) > self.limit and self.count(text) > self.limit

    def rules_out(self, text: str) -> bool:
        return self.overruns(text)

    def instruction(self, conversation: Conversation) -> str:
        stated = f"at most {self.limit} {self.unit}{'s' if self.limit > 1 else ''}"
        return f"Keep it short: {stated}." if self.limit / self.per_word <= SENTENCES[-1][0] else f"Use {stated}."

    def rephrased_instruction(self, conversation: Conversation) -> str:
        """Small models cannot count words, but they know how long a sentence is."""
        fitting = [length for words, length in SENTENCES if self.limit / self.per_word <= words]
        return f"Keep it to {fitting[0]}." if fitting else self.instruction(conversation)

    def may_show(self, start: str) -> bool:
        """Past half the limit, the answer may have to end with what has been shown."""
        return 2 * self.count(start) < self.limit or ends_cleanly(start)

    def failure(self, text: str) -> str:
        return f"{self.name}: {self.limit}"


class MaxWords(LengthLimit):
    """The answer has at most `limit` words."""

    name = "max_words"
    unit = "word"
    per_word = 1

    def count(self, text: str) -> int:
        return count_words(text)


class MaxChars(LengthLimit):
    """The answer has at most `limit` characters, as `len` counts them."""

    name = "max_chars"
    unit = "character"
    per_word = 6

    def count(self, text: str) -> int:
        return len(text)


class MaxSentences(LengthLimit):
    """The answer has at most `limit` sentences. Each item of a list counts as one."""

    name = "max_sentences"
    unit = "sentence"
    per_word = 1 / 20

    def count(self, text: str) -> int:
        return count_sentences(text)
