"""Limits on an answer's length."""

from typing import ClassVar

from rewardsteer.core.prose import count_sentences, count_words
from rewardsteer.errors import check_integer
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.base import Constraint

MAX_LIMIT = 1_000_000


class LengthLimit(Constraint):
    """At most `limit` of some unit. It scores 1 within the limit, and less the further past it."""

    unit: ClassVar[str]
    needs_ending = True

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

    def failure(self, text: str) -> str:
        return f"{self.name}: {self.limit}"


class MaxWords(LengthLimit):
    """The answer has at most `limit` words."""

    name = "max_words"
    unit = "word"

    def count(self, text: str) -> int:
        return count_words(text)

    def words_left(self, text: str) -> float:
        return self.limit - count_words(text)


class MaxChars(LengthLimit):
    """The answer has at most `limit` characters, as `len` counts them."""

    name = "max_chars"
    unit = "character"

    def count(self, text: str) -> int:
        return len(text)


class MaxSentences(LengthLimit):
    """The answer has at most `limit` sentences. Each item of a list counts as one."""

    name = "max_sentences"
    unit = "sentence"

    def count(self, text: str) -> int:
        return count_sentences(text)
