"""SGLang, through /generate and /classify. Its /v1/classify would give probabilities, not logits."""

import math
from typing import Any

from rewardsteer.backends.remote.dialect import Ask, Dialect, LogProbabilities, Piece, count_tokens
from rewardsteer.core.lease import Usage
from rewardsteer.core.tokens import Tokens


class Sglang(Dialect):
    name = "SGLang"

    async def spell(self, tokens: Tokens) -> str:
        body = {"model": self.model, "tokens": tokens, "skip_special_tokens": False}
        return str((await self._post("v1/detokenize", body))["text"])

    async def continue_(self, ask: Ask, usage: Usage) -> Piece:
        reply = await self._generate(ask, usage)
        tops = reply["meta_info"]["output_top_logprobs"] if ask.top else []
        return Piece(tuple(reply["output_ids"]), [_by_token(top) for top in tops])

    async def next_logprobs(self, tokens: Tokens, top: int, named: Tokens, usage: Usage) -> LogProbabilities:
        info = (await self._generate(Ask(tokens, top=top), usage, token_ids_logprob=named or None))["meta_info"]
        return _by_token(info["output_top_logprobs"][0] + (info["output_token_ids_logprobs"][0] if named else []))

    async def classify(self, tokens: Tokens, usage: Usage) -> list[float]:
        reply = await self._post("classify", {"input_ids": tokens})
        count_tokens(usage, len(tokens), reply["meta_info"].get("cached_tokens"))
        logits = reply["embedding"]
        return [float(logit) for logit in (logits if isinstance(logits, list) else [logits])]

    async def _generate(self, ask: Ask, usage: Usage, **extra: Any) -> Any:
        sampling = ask.sampling() | {"max_new_tokens": ask.length, "sampling_seed": ask.seed, "no_stop_trim": True}
        odds = {"return_logprob": bool(ask.top), "top_logprobs_num": ask.top}
        reply = await self._post("generate", {"input_ids": ask.tokens, "sampling_params": sampling, **odds, **extra})
        count_tokens(usage, len(ask.tokens), reply["meta_info"].get("cached_tokens"), len(reply["output_ids"]))
        return reply


def _by_token(entries: list[Any]) -> LogProbabilities:
    return {token: -math.inf if value is None else value for value, token, *_ in entries}
