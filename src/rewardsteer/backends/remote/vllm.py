"""vLLM, through /v1/completions and /classify."""

from typing import Any

from rewardsteer.backends.remote.client import RefusedError
from rewardsteer.backends.remote.dialect import Ask, Dialect, LogProbabilities, Piece, count_tokens
from rewardsteer.core import event_loop
from rewardsteer.core.lease import Usage
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError, ServerError

MAX_NAMED = 128
MAX_BIASED = 1024
MAX_TEMPERATURE = 2


class Vllm(Dialect):
    """vLLM's OpenAI-compatible routes, with its own fields for token ids."""

    name = "vLLM"

    async def spell(self, tokens: Tokens) -> str:
        return str((await self._post("detokenize", {"model": self.model, "tokens": tokens}))["prompt"])

    async def continue_(self, ask: Ask, usage: Usage, **extra: Any) -> Piece:
        if ask.temperature > MAX_TEMPERATURE:
            raise InputError(f"vLLM takes a temperature of at most {MAX_TEMPERATURE}, not {ask.temperature:g}.")
        if len(ask.forbidden) > MAX_BIASED:
            raise InputError(
                f"vLLM forbids at most {MAX_BIASED:,} tokens, not {len(ask.forbidden):,}: ban fewer words."
            )
        try:
            reply = await self._post("v1/completions", self._body(ask) | extra)
        except RefusedError as error:
            if "logprobs of" not in str(error):
                raise
            raise ServerError(
                f"This search needs {ask.top} log-probabilities: start vLLM with --max-logprobs 128."
            ) from None
        [choice] = reply["choices"]
        tokens = tuple(choice["token_ids"])
        tops = choice["logprobs"]["top_logprobs"] if ask.top else []
        count_tokens(usage, len(ask.tokens), _cached(reply), len(tokens))
        return Piece(tokens, [{int(k.removeprefix("token_id:")): v for k, v in top.items()} for top in tops])

    async def next_logprobs(self, tokens: Tokens, top: int, named: Tokens, usage: Usage) -> LogProbabilities:
        """A call reports the likeliest tokens or named ones, never both."""
        groups = [named[at : at + MAX_NAMED] for at in range(0, len(named), MAX_NAMED)]
        replies = await event_loop.together(
            self.continue_(Ask(tokens, top=top), usage),
            *(self.continue_(Ask(tokens, top=1), usage, logprob_token_ids=group) for group in groups),
        )
        found = {token: value for reply in replies for token, value in reply.tops[0].items()}
        if not found.keys() >= set(named):
            raise ServerError("Judges and requirements need logprob_token_ids, which this vLLM lacks: upgrade it.")
        return found

    async def classify(self, tokens: Tokens, usage: Usage) -> list[float]:
        body = {"model": self.model, "input": tokens, "add_special_tokens": False, "use_activation": False}
        reply = await self._post("classify", body)
        [scored] = reply["data"]
        count_tokens(usage, len(tokens), _cached(reply))
        return [float(logit) for logit in scored["probs"]]

    def _body(self, ask: Ask) -> dict[str, Any]:
        strongest = sorted(ask.bias.items(), key=lambda item: -abs(item[1]))[: MAX_BIASED - len(ask.forbidden)]
        return ask._replace(bias=dict(strongest)).sampling() | {
            "model": self.model,
            "prompt": ask.tokens,
            "add_special_tokens": False,
            "max_tokens": ask.length,
            "seed": ask.seed,
            "logprobs": ask.top or None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }


def _cached(reply: Any) -> int | None:
    """How many tokens the prefix cache spared. vLLM says so only with --enable-prompt-tokens-details."""
    cached: int | None = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
    return cached
