"""What a search asks of a model. Every layer shares these types, so they import no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from rewardsteer.core.tokens import Tokens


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
    # Report the odds of this many of the likeliest tokens, and of the named ones, at every position.
    report_top: int = 0
    report_named: Tokens = ()

    def ends_with(self, generated: int, token: int) -> bool:
        return generated >= self.max_new or token in self.end_tokens


class Logprobs(NamedTuple):
    """Untempered log-probabilities at one position, by token. `top` is best first; ties go to the lower id."""

    top: dict[int, float]
    named: dict[int, float]


class Generated(NamedTuple):
    tokens: Tokens
    logprobs: tuple[Logprobs, ...] = ()
