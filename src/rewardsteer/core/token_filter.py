"""Rules that narrow or reweigh the next token of a sequence: grammars, penalties and thinking budgets."""

from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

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


def allows(mask: Mask, token: int) -> bool:
    """Whether `token` is in `mask`."""
    return bool(mask >> token & 1)


class Penalty(NamedTuple):
    """Changes the logits of distinct `tokens`: each is made `factor` times worse, and then loses its offset."""

    tokens: "array[int]"
    factor: float
    offsets: "array[float]"


class AnswerLimits(NamedTuple):
    """What else bounds the answers that a filter shapes."""

    max_tokens: int
    min_tokens: int = 0
    stops: tuple[str, ...] = ()
    overrun: Callable[[str], bool] | None = None  # whether a text is past a length limit, if there is one
    admit: Callable[[str], bool] | None = None  # whether a whole answer meets all the constraints


class FilterState:
    """A filter's view of one sequence. It runs on the engine's thread between steps, so it must be quick."""

    waits = False  # The sequence must pause here, until its filter's `prepare` has run.

    def forced(self) -> int | None:
        """The next token, if there is no choice. The model is then not asked."""
        return None

    def logits(self, temperature: float) -> dict[int, float] | None:
        """The next token's logits, if the filter knows better than the model, which is then not asked."""
        return None

    def allowed(self) -> Mask:
        """The tokens that may come next."""
        return ANY_TOKEN

    def cues(self) -> Mask:
        """Tokens that may be drawn though they are not allowed, because `review` acts on the model's wish for them."""
        return 0

    def penalty(self) -> Penalty | None:
        """How to change the next token's logits."""
        return None

    def review(self, token: int) -> "FilterState | None":
        """None to accept a drawn token, or else the state from which to draw again, which may be this one."""
        return None

    def append(self, token: int) -> "FilterState | None":
        """Take the next token, which need not be an allowed one. Another state may be returned, to take over."""
        return None


class TokenFilter:
    """A rule that all the sequences of an answer share. Each gets a state of its own, so a fork or a cut is free."""

    def start(self, prompt: Tokens, answer: Tokens) -> FilterState:
        """The state after `answer`, which is every token generated so far, thoughts included."""
        raise NotImplementedError

    async def prepare(self, answer: Tokens) -> bool:
        """Do any slow work that the state after `answer` needs, and say whether a sequence waits just there."""
        return False
