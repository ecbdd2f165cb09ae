"""llama.cpp's server, through /completion.

It reports no probabilities for a token that ends inside a character, and none for named tokens. So `next_logprobs`
forces a plain token, the *anchor*, and reads what it needs from beside that one.
"""

import json
import math
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from rewardsteer.backends.remote.dialect import Ask, Dialect, LogProbabilities, Piece, count_tokens
from rewardsteer.core.lease import Usage
from rewardsteer.core.tokens import Tokens

LIFT = 100.0
ANCHOR_LEAD = 20.0
# The usual parser fails the request if the new text starts inside a character, as a period's may. This reads nothing.
NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class LlamaCpp(Dialect):
    """llama.cpp's own routes. Each call names the model, since a server in router mode has several."""

    name = "llama.cpp"
    serves_rewards = False

    async def prepare(self) -> None:
        properties = await self.client.call(f"{self.client.endpoint.root}/props?{urlencode({'model': self.model})}")
        slots: int = properties["total_slots"]
        self.context = properties["default_generation_settings"]["n_ctx"] - 1
        self.row_cost = max(0.05, 1 / slots)
        self.client.suggest_limit(slots)  # More would queue there, and their wait would count against the timeout.
        self._anchor: int = (await self._post("tokenize", {"content": "a"}))["tokens"][-1]

    async def spell(self, tokens: Tokens) -> str:
        return str((await self._post("detokenize", {"tokens": tokens}, retries=0))["content"])  # 500 for a strange id

    async def continue_(self, ask: Ask, usage: Usage) -> Piece:
        bias = [*ask.bias.items(), *((token, False) for token in ask.forbidden)]
        reply = await self._complete(ask, usage, logit_bias=bias)
        reports = reply.get("completion_probabilities", []) if ask.top else []
        return Piece(tuple(reply["tokens"]), [_by_token(report) for report in reports])

    async def next_logprobs(self, tokens: Tokens, top: int, named: Tokens, usage: Usage) -> LogProbabilities:
        reply = await self._complete(Ask(tokens, top=top), usage, logit_bias=[[self._anchor, LIFT]])
        [report] = reply["completion_probabilities"]
        found = _by_token(report) | {self._anchor: report["logprob"]}
        if unseen := set(named) - found.keys():
            found |= await self._beside_anchor(tokens, unseen, report["logprob"], usage)
        return found

    async def _beside_anchor(self, tokens: Tokens, named: set[int], anchor: float, usage: Usage) -> LogProbabilities:
        """Lifted by one amount, the named tokens head the list and keep their ratios to the anchor."""
        bias = [[self._anchor, LIFT + ANCHOR_LEAD - anchor], *([token, LIFT] for token in named)]
        ask = Ask(tokens, temperature=1.0, top_k=len(bias), top=len(bias))
        [report] = (await self._complete(ask, usage, logit_bias=bias, post_sampling_probs=True))[
            "completion_probabilities"
        ]
        shares = {each["id"]: each["prob"] for each in report["top_probs"]}
        return {
            token: math.log(shares[token] / shares[self._anchor]) + ANCHOR_LEAD if shares.get(token) else -math.inf
            for token in named
        }

    async def _complete(self, ask: Ask, usage: Usage, **extra: Any) -> Any:
        body = {
            "prompt": ask.tokens,
            "n_predict": ask.length,
            "n_cmpl": 1,
            "samplers": ["penalties", "top_k", "temperature", "top_p"],  # in our order, and with no min-p
            "repeat_penalty": ask.repetition_penalty,
            "repeat_last_n": 0 if ask.repetition_penalty == 1 else len(ask.tokens) + ask.length,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "temperature": ask.temperature,
            "top_k": ask.top_k if ask.temperature else 1,
            "top_p": ask.top_p,
            "dynatemp_range": 0.0,
            "mirostat": 0,
            "ignore_eos": False,
            "stop": [],
            "seed": ask.seed,
            "n_probs": ask.top,
            "cache_prompt": True,
            "return_tokens": True,
            "chat_parser": NO_PARSER,
            "response_fields": ["tokens", "completion_probabilities", "timings"],
        }
        reply = await self._post("completion", body | extra)
        count_tokens(usage, len(ask.tokens), reply["timings"].get("cache_n"), len(reply["tokens"]))
        return reply

    async def _post(self, route: str, body: Mapping[str, Any], retries: int | None = None) -> Any:
        return await super()._post(route, {"model": self.model, **body}, retries)


def _by_token(report: Any) -> LogProbabilities:
    return {each["id"]: each["logprob"] for each in report["top_logprobs"]}
