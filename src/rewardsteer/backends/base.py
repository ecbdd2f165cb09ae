"""What methods and rewards need from a model, wherever it runs."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rewardsteer.core.conversation import Message
from rewardsteer.core.decoding import Decoding, Generated
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError
from rewardsteer.tokenization.chat import Chat

if TYPE_CHECKING:
    from typing_extensions import TypeIs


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
    """A classifier's input. `token_types` tell apart the two texts of a pair."""

    tokens: Tokens
    token_types: Tokens | None = None


class _BackendTraits(Protocol):
    """What both kinds of backend say of themselves."""

    @property
    def name(self) -> str:
        """What `result.stats.backend` says."""

    @property
    def path(self) -> str:
        """How a local model's steps are computed. It is empty for one on a server."""

    @property
    def row_cost(self) -> float:
        """What one more row adds to a step, as a share of a step with none. Fixed, so that searches repeat."""


class Backend(_BackendTraits, Protocol):
    """A policy that takes and gives token ids, here or on a server."""

    chat: Chat
    reads_in_one_pass: bool  # If not, `logprobs` costs a call for each token.

    async def generate(self, rows: Sequence[Row], lease: CacheLease, usage: Usage) -> list[Generated]:
        """The new tokens of each row. A row that `watch` ended may have run a little further."""

    async def logprobs(
        self, continuations: Sequence[Continuation], lease: CacheLease, usage: Usage
    ) -> list[list[float]]:
        """The untempered log-probability of each given token."""


class ChatReply(NamedTuple):
    """A chat API's whole answer."""

    text: str
    thoughts: str
    was_cut: bool
    first_odds: dict[str, float] | None  # probabilities, by spelling, of the first token that is not blank
    tokens: int
    left_out: Sequence[str] = ()  # fields of the request that the server refused


class ChatBackend(_BackendTraits, Protocol):
    """A policy that can only answer messages."""

    @property
    def chat(self) -> None:
        """It has none, since the template and the tokenizer are the server's."""

    async def ask(self, messages: Sequence[Message], max_tokens: int, top: int = 0, **fields: Any) -> ChatReply:
        """One answer, with the `top` likeliest first tokens. `fields` go into the request as they are."""


class ServerFormat(NamedTuple):
    """A requirement in the terms of a chat API's structured output."""

    schema: Mapping[str, Any]
    text_of: Callable[[Any], str]  # the answer's text, from a value that meets the schema

    def response_format(self) -> dict[str, Any]:
        """The request's field. These APIs write only objects, so any other value is asked for inside one."""
        schema = dict(self.schema)
        if not self._is_object:
            shared: dict[str, Any] = {key: schema.pop(key) for key in ("$defs", "definitions") if key in schema}
            wrapper = {"properties": {"answer": schema}, "required": ["answer"], "additionalProperties": False}
            schema = {"type": "object", **wrapper, **shared}
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}

    def read(self, reply: str) -> str:
        """The answer's text, from a reply in that format."""
        return reply if self._is_object else self.text_of(json.loads(reply)["answer"])

    @property
    def _is_object(self) -> bool:
        return self.schema.get("type") == "object"


Policy = Backend | ChatBackend


def takes_tokens(policy: Policy) -> "TypeIs[Backend]":
    """Whether `policy` is a `Backend`, rather than a `ChatBackend`."""
    return policy.chat is not None


def has_template(policy: Policy) -> bool:
    """Whether `policy` reads a conversation as turns, rather than as plain text."""
    return not takes_tokens(policy) or policy.chat.has_template


def token_backend(policy: Policy, ability: str = "work token by token") -> Backend:
    """`policy`, for work that a chat API cannot do."""
    if not takes_tokens(policy):
        raise beyond_chat_api(ability)
    return policy


def beyond_chat_api(ability: str) -> InputError:
    """The error for a request that needs more of a chat API than it has."""
    advice = "use sample or best-of-n on whole answers, or a vLLM, SGLang or llama.cpp server"
    return InputError(f"This request needs to {ability}, which a plain chat API cannot: {advice}.")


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
    """A reward model, here or on a server."""

    reach: Reach

    async def classify(self, inputs: Sequence[Encoded], lease: CacheLease) -> list[list[float]]:
        """The raw logits of each input."""
