"""Decoding an answer that grows, or is cut back, without decoding all of it again."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Self

from rewardsteer.core.tokens import Tokens, common_prefix_length

STRIDE = 16  # tokens between checkpoints
CONTEXT = 8  # tokens decoded again before a checkpoint, for a split character or a word's leading space


class _Checkpoint(NamedTuple):
    tokens: int
    characters: int
    context: Tokens
    context_characters: int


@dataclass(frozen=True)
class Decoded:
    """The text that some tokens add to an anchor, with checkpoints from which other tokens' text can be resumed."""

    anchor: Tokens
    tokens: Tokens
    text: str
    checkpoints: tuple[_Checkpoint, ...]

    @classmethod
    def of(cls, decode: Callable[[Tokens], str], anchor: Tokens, tokens: Tokens, since: Self | None) -> Self:
        """Decode `tokens`, resuming from the last checkpoint that they share with `since`."""
        if since is None or since.anchor != anchor:
            since = cls(anchor, (), "", (_Checkpoint(0, 0, anchor, len(decode(anchor))),))
        shared = since.shares(tokens)
        checkpoints = since.checkpoints[: bisect_right(since.checkpoints, shared, key=attrgetter("tokens"))]
        last = checkpoints[-1]
        text = since.text[: last.characters]
        for count in range(last.tokens + STRIDE, len(tokens) + 1, STRIDE):
            context = tokens[count - CONTEXT : count]
            if characters := len(decode(context)):  # Without one whole character, it does not tell where others begin.
                text += _added(decode, last, tokens[last.tokens : count])
                last = _Checkpoint(count, len(text), context, characters)
                checkpoints += (last,)
        return cls(anchor, tokens, text + _added(decode, last, tokens[last.tokens :]), checkpoints)

    def shares(self, tokens: Tokens) -> int:
        """How many leading tokens it has in common with `tokens`."""
        if tokens[: len(self.tokens)] == self.tokens:
            return len(self.tokens)
        return common_prefix_length(self.tokens, tokens)


def _added(decode: Callable[[Tokens], str], start: _Checkpoint, tokens: Tokens) -> str:
    return decode(start.context + tokens)[start.context_characters :]
