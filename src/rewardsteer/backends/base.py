"""What methods and rewards need from a model, wherever it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

from rewardsteer.core.conversation import Message
from rewardsteer.core.decoding import Decoding, Generated
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.core.tokens import Tokens
from rewardsteer.tokenization.chat import Chat


class Row(NamedTuple):
    """A sequence to continue. `watch` sees the new tokens as they come, and returns True to end the row early."""

    tokens: Tokens
    decoding: Decoding
    watch: Callable[[Tokens], bool] | None = None


class Continuation(NamedTuple):
    """Given `tokens` that follow a `prefix`."""

    prefix: Tokens
    tokens: Tokens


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

    async def generate(self, rows: Sequence[Row], lease: CacheLease, usage: Usage) -> list[Generated]:
        """The new tokens of each row. A row that `watch` ended may have run a little further."""

    async def logprobs(
        self, continuations: Sequence[Continuation], lease: CacheLease, usage: Usage
    ) -> list[list[float]]:
        """The untempered log-probability of each given token."""


async def token_by_token(
    backend: Backend, continuations: Sequence[Continuation], lease: CacheLease, usage: Usage
) -> list[list[float]]:
    """`Backend.logprobs` from one row for each token, for a backend that cannot read them in one pass."""
    rows = [
        Row(prefix + tokens[:at], Decoding(max_new=1, report_top=1, report_named=(token,)))
        for prefix, tokens in continuations
        for at, token in enumerate(tokens)
    ]
    steps = iter(await backend.generate(rows, lease, usage) if rows else ())
    return [[next(steps).logprobs[0].named[token] for token in tokens] for _, tokens in continuations]


class ChatReply(NamedTuple):
    text: str
    thoughts: str
    was_cut: bool
    first_odds: dict[str, float] | None  # probabilities, by spelling, of the first token that is not blank
    tokens: int


class Chatter:
    """A backend that takes no token ids, and can only answer messages."""

    async def ask(self, messages: Sequence[Message], max_tokens: int, top: int = 0, **sampling: Any) -> ChatReply:
        raise NotImplementedError

    def lacks(self, ability: str) -> NoReturn:
        raise NotImplementedError


class Reach(NamedTuple):
    """How a classifier reads its input."""

    causal: bool
    limit: int
    pad: int | None

    def scored(self, tokens: Tokens) -> Tokens:
        """A stock causal classifier scores the last token that is not its pad token, even if that is also its end."""
        end = len(tokens)
        while self.causal and end > 1 and tokens[end - 1] == self.pad:
            end -= 1
        return tokens[:end]


class Classifier(Protocol):
    reach: Reach

    async def classify(self, inputs: Sequence[Encoded], lease: CacheLease) -> list[list[float]]:
        """The raw logits of each input."""
