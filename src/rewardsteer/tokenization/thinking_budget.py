"""A token filter that closes a thought which has gone on for too long."""

from dataclasses import dataclass

from rewardsteer.core.token_filter import FilterState, TokenFilter
from rewardsteer.core.tokens import Tokens
from rewardsteer.tokenization.thoughts import Thought, ThoughtReader

# By default the answer keeps a quarter of the room, within these bounds, and never more than half.
LEAST_KEPT = 128
MOST_KEPT = 2048


@dataclass(frozen=True)
class ThinkingBudget(TokenFilter):
    """Forces the marks that end a thought, if it is still open after `limit` generated tokens."""

    reader: ThoughtReader
    opened_by_prompt: bool
    limit: int

    @classmethod
    def of(cls, reader: ThoughtReader, opened_by_prompt: bool, budget: int | None, room: int) -> "ThinkingBudget":
        """`budget` tokens after the opening mark, or by default as many as leave some of `room` for the answer."""
        opening = 0 if opened_by_prompt else len(reader.opening_tokens)
        if budget is not None:
            return cls(reader, opened_by_prompt, opening + budget)
        kept = min(max(room // 4, LEAST_KEPT), MOST_KEPT, room // 2)
        return cls(reader, opened_by_prompt, max(opening, room - kept - len(reader.ending_tokens)))

    def start(self, prompt: Tokens, answer: Tokens) -> FilterState:
        """The state after `answer`, which may be part of the way through the closing marks."""
        return _Closing(self, answer)


class _Closing(FilterState):
    """It reads nothing before the limit, or after the answer has begun."""

    def __init__(self, budget: ThinkingBudget, answer: Tokens) -> None:
        self._budget = budget
        self._tokens = list(answer)
        self._thought = Thought(answer_start=None)

    def forced(self) -> int | None:
        budget = self._budget
        if len(self._tokens) < budget.limit or self._thought.answer_start is not None:
            return None
        tokens = tuple(self._tokens)
        self._thought = budget.reader.read(tokens, budget.opened_by_prompt, self._thought)
        if not (self._thought.is_open and self._thought.has_begun):
            return None
        ending = budget.reader.ending_tokens
        written = max(count for count in range(len(ending)) if tokens[len(tokens) - count :] == ending[:count])
        return ending[written]

    def append(self, token: int) -> None:
        self._tokens.append(token)
