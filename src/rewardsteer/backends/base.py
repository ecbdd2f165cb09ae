"""What methods and rewards need from a model, wherever it runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from rewardsteer.backends.chat import Chat
from rewardsteer.work import Decoding, Generated, Ticket, Tokens, Usage


class Row(NamedTuple):
    """A sequence to continue. `watch` sees the new tokens as they come, and returns True to end the row early."""

    tokens: Tokens
    decoding: Decoding
    watch: Callable[[Tokens], bool] | None = None


class Encoded(NamedTuple):
    tokens: Tokens
    token_types: Tokens | None = None


class Backend(Protocol):
    chat: Chat

    @property
    def name(self) -> str: ...

    @property
    def row_cost(self) -> float:
        """What one more row adds to a step, as a share of a step with none. Fixed, so that searches repeat."""

    async def generate(self, rows: Sequence[Row], ticket: Ticket, usage: Usage) -> list[Generated]:
        """The new tokens of each row. A row that `watch` ended may have run a little further."""
