"""What every server that takes token ids can do, each in its own words."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from rewardsteer.backends.remote.client import Client
from rewardsteer.core.lease import Usage
from rewardsteer.core.tokens import Tokens

NEVER = -100.0  # the strongest bias that all servers take
LogProbabilities = dict[int, float]


class Ask(NamedTuple):
    """Dialects send all of it, and turn off whatever else their server would apply by default."""

    tokens: Tokens
    length: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    forbidden: frozenset[int] = frozenset()
    end_tokens: frozenset[int] = frozenset()
    top: int = 0  # report this many of the likeliest tokens; only at temperature 0

    def sampling(self) -> dict[str, Any]:
        """In the words that vLLM and SGLang share."""
        return {
            "n": 1,
            "temperature": self.temperature,
            "top_k": self.top_k or -1,
            "top_p": max(self.top_p, 1e-9),
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logit_bias": dict.fromkeys(map(str, self.forbidden), NEVER) or None,
            "stop_token_ids": sorted(self.end_tokens),
        }


class Piece(NamedTuple):
    tokens: Tokens
    tops: Sequence[LogProbabilities] = ()  # One for each token, or the server lost some. Forbidden ones may be in.


class Dialect:
    name: ClassVar[str]
    serves_rewards = True
    row_cost = 0.01
    usual_requests = 256

    def __init__(self, client: Client, card: Mapping[str, Any]) -> None:
        """`card` is the model's entry in /v1/models."""
        self.client, self.model = client, card["id"]
        self.context: int | None = card.get("max_model_len")

    async def prepare(self) -> None:
        self.client.suggest_limit(self.usual_requests)

    async def spell(self, tokens: Tokens) -> str:
        """The server's text for these ids, control tokens included."""
        raise NotImplementedError

    async def continue_(self, ask: Ask, usage: Usage) -> Piece:
        raise NotImplementedError

    async def next_logprobs(self, tokens: Tokens, top: int, named: Tokens, usage: Usage) -> LogProbabilities:
        """Untempered, for the `top` likeliest next tokens and for the `named` ones."""
        raise NotImplementedError

    async def classify(self, tokens: Tokens, usage: Usage) -> list[float]:
        """A reward model's raw logits."""
        raise NotImplementedError

    async def _post(self, route: str, body: Mapping[str, Any], retries: int | None = None) -> Any:
        return await self.client.call(f"{self.client.endpoint.root}/{route}", body, retries)


def count_tokens(usage: Usage, prompt: int, cached: int | None, generated: int = 1) -> None:
    usage.computed += prompt - (cached or 0) + generated - 1
    usage.reused += cached or 0
