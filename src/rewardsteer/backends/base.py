"""What methods and rewards need from a model, wherever it runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from rewardsteer.backends.chat import Chat
from rewardsteer.work import Decoding, Ticket, Tokens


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

    async def generate(self, rows: Sequence[Row], ticket: Ticket) -> list[Tokens]:
        """The new tokens of each row. A row that `watch` ended may have run a little further."""


class Classifier(Protocol):
    async def classify(self, inputs: Sequence[Encoded], ticket: Ticket) -> list[list[float]]:
        """The raw logits of each input, as the model gives them for that input alone."""
