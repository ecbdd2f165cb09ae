"""SGLang, through /generate and /classify. Its /v1/classify would give probabilities, not logits."""

import math
from typing import Any

from rewardsteer.backends.remote.dialect import Ask, Dialect, LogProbabilities, Piece, count_tokens
from rewardsteer.core.lease import Usage
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError

RESERVED = 6  # tokens of the context that no input may reach


class Sglang(Dialect):
    """SGLang's own routes, which name no model, and run the base unless they are told of an adapter."""

    name = "SGLang"

    async def prepare(self) -> None:
        await super().prepare()
        self.context = self.context and self.context - RESERVED
        self._adapter = {"lora_path": self.model} if self.is_adapter else {}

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
        reply = await self._post("classify", {"input_ids": tokens, **self._adapter})
        count_tokens(usage, len(tokens), reply["meta_info"].get("cached_tokens"))
        logits = reply["embedding"]
        return [float(logit) for logit in (logits if isinstance(logits, list) else [logits])]

    async def _generate(self, ask: Ask, usage: Usage, **extra: Any) -> Any:
        if ask.repetition_penalty != 1:
            raise InputError("SGLang's repetition_penalty forgets all before each call: use frequency_penalty.")
        seed = {"sampling_seed": ask.seed} if ask.temperature else {}  # A seed can slow its sampler.
        sampling = ask.sampling() | seed | {"max_new_tokens": ask.length, "no_stop_trim": True}
        report = {"return_logprob": bool(ask.top), "top_logprobs_num": ask.top}
        body = {"input_ids": ask.tokens, "sampling_params": sampling, **report, **self._adapter, **extra}
        reply = await self._post("generate", body)
        count_tokens(usage, len(ask.tokens), reply["meta_info"].get("cached_tokens"), len(reply["output_ids"]))
        return reply


def _by_token(entries: list[Any]) -> LogProbabilities:
    return {token: -math.inf if value is None else value for value, token, *_ in entries}
