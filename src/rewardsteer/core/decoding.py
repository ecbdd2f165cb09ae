"""What a search asks of a model. Every layer shares these types, so they import no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from rewardsteer.core.token_filter import TokenFilter
from rewardsteer.core.tokens import Tokens

COLDEST = 1e-6  # Any lower temperature is greedy, since dividing by it can overflow.


@dataclass(frozen=True)
class Decoding:
    """How to choose the tokens that continue one sequence."""

    max_new: int
    end_tokens: frozenset[int] = frozenset()
    min_new: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    # A token's randomness comes from the key and its position in the answer alone; `position` is the first one's.
    key: int = 0
    position: int = 0
    forbidden: frozenset[int] = frozenset()
    filters: tuple[TokenFilter, ...] = ()  # To them, the sequence's last `position` tokens are the answer so far.
    # Report the odds of this many of the likeliest tokens, and of the named ones, at every position.
    report_top: int = 0
    report_named: Tokens = ()

    def ends_with(self, generated: int, token: int) -> bool:
        """Whether `token`, as the last of `generated` new ones, ends the sequence."""
        return generated >= self.max_new or token in self.end_tokens

    def forbidden_after(self, generated: int) -> frozenset[int]:
        """The tokens that may not follow that many new ones."""
        return self.forbidden | self.end_tokens if generated < self.min_new else self.forbidden


class Logprobs(NamedTuple):
    """Untempered log-probabilities at one position, by token. `top` is best first; ties go to the lower id.

    They are the model's after any penalties. A token that is not allowed has none, and its share goes to no other.
    """

    top: dict[int, float]
    named: dict[int, float]


class Pick(NamedTuple):
    """A sequence's next token, and the log-probabilities there if they were asked for."""

    token: int
    logprobs: Logprobs | None = None


class Generated(NamedTuple):
    """The new tokens of one sequence, with the log-probabilities at each if they were asked for."""

    tokens: Tokens
    logprobs: tuple[Logprobs, ...] = ()
