"""Results in OpenAI's shapes."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from rewardsteer.core.result import Result

Json = dict[str, Any]

STEER_FIELDS = ("reward", "rewards", "satisfied", "unmet", "method", "seed", "notes", "stats")


class ResponseBuilder:
    """One response, whole or in chunks. As with OpenAI, it has the new text and not a pre-filled start."""

    def __init__(self, model: str, chat: bool, refusal: str, with_trace: bool, prefills: Sequence[str], n: int) -> None:
        self._chat, self._refusal, self._with_trace, self._n = chat, refusal, with_trace, n
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._to_skip = [len(prefill) for prefill in prefills]

    def whole(self, results: Sequence[Result]) -> Json:
        choices = []
        for index, result in enumerate(results):
            text = self._new(index, result.text) if result.satisfied else self._refusal
            content = (
                {"message": {"role": "assistant", "content": text, "refusal": None}} if self._chat else {"text": text}
            )
            choices.append({"index": index, **content, "logprobs": None, **self._ending(result)})
        kind = "chat.completion" if self._chat else "text_completion"
        return {
            **self._head,
            "object": kind,
            "choices": choices,
            "usage": self._usage(results),
            "steer": choices[0]["steer"],
        }

    def opening(self, index: int) -> list[Json]:
        return [self._chunk(index, {"role": "assistant", "content": ""})] if self._chat else []

    def piece(self, index: int, text: str) -> list[Json]:
        new = self._new(index, text)
        return [self._chunk(index, {"content": new})] if new else []

    def closing(self, index: int, result: Result) -> list[Json]:
        last = self._chunk(index, {}, **self._ending(result))
        last["steer"] = last["choices"][0]["steer"]
        return [last] if result.satisfied else [self._chunk(index, {"content": self._refusal}), last]

    def usage_chunk(self, results: Sequence[Result]) -> Json:
        return self._chunk(0, {}) | {"choices": [], "usage": self._usage(results)}

    def _new(self, index: int, text: str) -> str:
        skipped = min(self._to_skip[index], len(text))
        self._to_skip[index] -= skipped
        return text[skipped:]

    def _chunk(self, index: int, delta: Json, **ending: Any) -> Json:
        content = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
        choice = {"index": index, **content, "logprobs": None, "finish_reason": None, **ending}
        return {
            **self._head,
            "object": "chat.completion.chunk" if self._chat else "text_completion",
            "choices": [choice],
        }

    def _ending(self, result: Result) -> Json:
        steer = {name: getattr(result, name) for name in STEER_FIELDS} | {"stats": vars(result.stats)}
        return {
            "finish_reason": result.finish_reason if result.satisfied else "content_filter",
            "steer": steer | ({"trace": result.trace} if self._with_trace else {}),
        }

    def _usage(self, results: Sequence[Result]) -> Json:
        prompt = sum(result.stats.prompt_tokens for result in results[:: self._n])
        completion = sum(len(result.token_ids) for result in results)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
