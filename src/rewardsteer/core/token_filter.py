"""Rules that narrow or reweigh the next token of a sequence: grammars, penalties and thinking budgets."""

from array import array
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, Protocol

from rewardsteer.core.tokens import Tokens

# A set of tokens as the bits of one integer: bit n is token n. So `a & b` allows what both do, and `~a` all the rest.
Mask = int
ANY_TOKEN: Mask = -1


def mask_of(tokens: Iterable[int]) -> Mask:
    """The mask that allows these tokens alone."""
    tokens = list(tokens)
    bits = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")


_cached_mask_of = lru_cache(256)(mask_of)


class Penalty(NamedTuple):
    """Changes the logits of distinct `tokens`: each is made `factor` times worse, and then loses its offset."""

    tokens: "array[int]"
    factor: float
    offsets: "array[float]"


class FilterState:
    """A filter's view of one sequence. It runs on the engine's thread between steps, so it must be quick."""

    def forced(self) -> int | None:
        """The next token, if there is no choice. The model is then not asked."""
        return None

    def allowed(self) -> Mask:
        """The tokens that may come next."""
        return ANY_TOKEN

    def penalty(self) -> Penalty | None:
        """How to change the next token's logits."""
        return None

    def append(self, token: int) -> None:
        """Take the next token. Another filter may have forced it, so it need not be an allowed one."""


class TokenFilter(Protocol):
    """A rule that all the sequences of an answer share. Each gets a state of its own, so a fork or a cut is free."""

    def start(self, prompt: Tokens, answer: Tokens) -> FilterState:
        """The state after `answer`, which is every token generated so far, thoughts included."""


class FilterStack:
    """The states of all of one sequence's filters. Where they conflict, the earlier filter wins."""

    def __init__(self, filters: Iterable[TokenFilter], tokens: Tokens, answer_length: int) -> None:
        split = len(tokens) - answer_length
        self._states = [each.start(tokens[:split], tokens[split:]) for each in filters]

    def forced(self) -> int | None:
        """The next token, if a filter leaves no choice."""
        return next((token for state in self._states if (token := state.forced()) is not None), None)

    def allowed(self, forbidden: frozenset[int]) -> Mask:
        """What the filters allow, less `forbidden`. It is never empty: a rule that would empty it is passed over."""
        mask = ANY_TOKEN
        for state in self._states:
            mask = mask & state.allowed() or mask
        return mask & ~_cached_mask_of(forbidden) or mask

    def penalties(self) -> list[Penalty]:
        """The changes to the next token's logits, in order."""
        return [penalty for state in self._states if (penalty := state.penalty()) and penalty.tokens]

    def append(self, token: int) -> None:
        """Tell every filter the next token."""
        for state in self._states:
            state.append(token)
