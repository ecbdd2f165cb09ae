"""What every server that takes token ids can do, each in its own words."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from rewardsteer.backends.remote.client import Client
from rewardsteer.core.lease import Usage
from rewardsteer.core.tokens import Tokens

NEVER = -100.0  # the strongest bias that all servers take
LogProbabilities = dict[int, float]


class Ask(NamedTuple):
    """One call for more tokens. Dialects send all of it, and turn off their server's other defaults."""

    tokens: Tokens
    length: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    forbidden: frozenset[int] = frozenset()
    bias: Mapping[int, float] = MappingProxyType({})  # added to these tokens' logits
    repetition_penalty: float = 1.0  # on every token so far, the prompt's included
    end_tokens: frozenset[int] = frozenset()
    top: int = 0  # report this many of the likeliest tokens; only at temperature 0

    def sampling(self) -> dict[str, Any]:
        """Its sampling fields, in the words that vLLM and SGLang share."""
        bias = {token: min(max(size, NEVER), -NEVER) for token, size in self.bias.items()}
        bias |= dict.fromkeys(self.forbidden, NEVER)
        return {
            "n": 1,
            "temperature": self.temperature,
            "top_k": self.top_k or -1,
            "top_p": max(self.top_p, 1e-9),
            "min_p": 0.0,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logit_bias": {str(token): size for token, size in bias.items()} or None,
            "stop_token_ids": sorted(self.end_tokens),
        }


class Piece(NamedTuple):
    """The tokens from one call."""

    tokens: Tokens
    tops: Sequence[LogProbabilities] = ()  # One for each token, or the server lost some. Forbidden ones may be in.


class Dialect:
    """One kind of server's routes and fields."""

    name: ClassVar[str]
    serves_rewards = True
    row_cost = 0.01
    usual_requests = 256

    def __init__(self, client: Client, card: Mapping[str, Any]) -> None:
        """`card` is the model's entry in /v1/models."""
        self.client = client
        self.model = card["id"]
        self.is_adapter = bool(card.get("parent"))
        self.context: int | None = card.get("max_model_len")

    async def prepare(self) -> None:
        """Ask the server whatever must be known before the first row."""
        self.client.suggest_limit(self.usual_requests)

    async def spell(self, tokens: Tokens) -> str:
        """The server's text for these ids, control tokens included."""
        raise NotImplementedError

    async def continue_(self, ask: Ask, usage: Usage) -> Piece:
        """The next tokens, up to `ask.length` or an end token."""
        raise NotImplementedError

    async def next_logprobs(self, tokens: Tokens, top: int, named: Tokens, usage: Usage) -> LogProbabilities:
        """The untempered log-probabilities of the `top` likeliest next tokens and of the `named` ones."""
        raise NotImplementedError

    async def classify(self, tokens: Tokens, usage: Usage) -> list[float]:
        """A reward model's raw logits."""
        raise NotImplementedError

    async def _post(self, route: str, body: Mapping[str, Any], retries: int | None = None) -> Any:
        return await self.client.call(f"{self.client.endpoint.root}/{route}", body, retries)


def count_tokens(usage: Usage, prompt: int, cached: int | None, generated: int = 1) -> None:
    """Add one call to `usage`."""
    usage.computed += prompt - (cached or 0) + generated - 1
    usage.reused += cached or 0
