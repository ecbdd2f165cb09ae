"""Requirements that are regular expressions."""

import math

import regex

from rewardsteer.core.conversation import check_text
from rewardsteer.errors import InputError, RewardError
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.base import Constraint

MAX_PATTERN = 10_000
MAX_REPEATS = 100_000


class Regex(Constraint):
    """1 if the pattern is found in the answer, and a half if more text could still make it so."""

    name = "regex"
    judges_prefixes = False  # More text can undo a match.
    fixes_form = True
    match_seconds = 1.0

    def __init__(self, pattern: str) -> None:
        if len(check_text("The pattern", pattern)) > MAX_PATTERN:
            raise InputError(f"The pattern has more than {MAX_PATTERN:,} characters: shorten it.")
        if _repeats(pattern) > MAX_REPEATS:
            raise InputError(f"The pattern repeats something more than {MAX_REPEATS:,} times: lower the count.")
        try:
            self._pattern = regex.compile(pattern)
        except (regex.error, RecursionError) as error:
            raise InputError(f"The pattern {pattern[:60]!r} is not a regular expression: {error}.") from None

    def measure(self, response: Response) -> float:
        return 1.0 if self._search(response.text, partial=False) else 0.0 if self.rules_out(response.text) else 0.5

    def rules_out(self, text: str) -> bool:
        return not self._search(text, partial=True)

    def _search(self, text: str, partial: bool) -> bool:
        try:
            return self._pattern.search(text, partial=partial, timeout=self.match_seconds, concurrent=True) is not None
        except TimeoutError:
            raise RewardError("The pattern took over a second on one answer: remove its nested repeats.") from None


def _repeats(pattern: str) -> int:
    """An upper bound on how far compiling unrolls the pattern, which no timeout covers. Only groups can nest."""
    counts = [(bool(group), int(count)) for group, count in regex.findall(r"(\)\s*)?\{\s*(\d{1,99})", pattern)]
    largest = max((count for of_group, count in counts if not of_group), default=1)
    return max(largest, 1) * math.prod(max(count, 1) for of_group, count in counts if of_group)
