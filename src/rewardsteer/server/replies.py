"""Results in OpenAI's shapes."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rewardsteer.core.result import Result, Update
from rewardsteer.server.logprobs import chat_logprobs, text_logprobs

Json = dict[str, Any]

STEER_FIELDS = ("parsed", "reward", "rewards", "satisfied", "unmet", "method", "seed", "notes", "stats")
TRACE_FIELDS = ("trace", "candidates")  # They show answers that lost or were withheld.


class ResponseBuilder:
    """One response, whole or in chunks. As with OpenAI, it has the new text and not a pre-filled start."""

    def __init__(self, model: str, chat: bool, refusal: str, with_trace: bool, prefills: Sequence[str], n: int) -> None:
        self._chat = chat
        self._refusal = refusal
        self._with_trace = with_trace
        self._n = n
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._to_skip = [len(prefill) for prefill in prefills]

    def whole(self, results: Sequence[Result]) -> Json:
        """The response to a request that does not stream."""
        choices = [self._choice(index, result) for index, result in enumerate(results)]
        kind = "chat.completion" if self._chat else "text_completion"
        return {
            **self._head,
            "object": kind,
            "choices": choices,
            "usage": self._usage(results),
            "steer": choices[0]["steer"],
        }

    def opening(self, index: int) -> list[Json]:
        """The chunks that begin a choice."""
        return [self._chunk(index, {"role": "assistant", "content": ""})] if self._chat else []

    def chunks(self, index: int, update: Update) -> list[Json]:
        """The chunks that tell of one update of a choice."""
        if update.result:
            return self._closing(index, update.result)
        if update.event:
            return [self._chunk(index, {}) | {"steer_event": update.event}] if self._with_trace else []
        new = self._new(index, update.text)
        return [self._chunk(index, {"content": new})] if new else []

    def usage_chunk(self, results: Sequence[Result]) -> Json:
        """The last chunk of a stream that asked for its usage."""
        return self._chunk(0, {}) | {"choices": [], "usage": self._usage(results)}

    def _choice(self, index: int, result: Result) -> Json:
        text = self._refusal if _is_withheld(result) else self._new(index, result.text)
        content = None if result.tool_calls and not text else text
        message = {"role": "assistant", "content": content, "refusal": None, **_besides_text(result)}
        return {"index": index, **({"message": message} if self._chat else {"text": text}), **self._ending(result)}

    def _closing(self, index: int, result: Result) -> list[Json]:
        """The chunks that end a choice. Thoughts and calls come last, once the guards have read them."""
        delta: Json = {"content": self._refusal} if _is_withheld(result) else _besides_text(result)
        for number, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = number
        last = self._chunk(index, {}, **self._ending(result))
        last["steer"] = last["choices"][0]["steer"]
        return [self._chunk(index, delta), last] if delta else [last]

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
        names = STEER_FIELDS + TRACE_FIELDS if self._with_trace else STEER_FIELDS
        fields = (result if self._with_trace else replace(result, trace=[], candidates=[])).to_dict()
        shape = chat_logprobs if self._chat else text_logprobs
        return {
            "logprobs": None if result.logprobs is None else shape([each for each in result.logprobs if each.in_text]),
            "finish_reason": "content_filter" if _is_withheld(result) else result.finish_reason,
            "steer": {name: fields[name] for name in names},
        }

    def _usage(self, results: Sequence[Result]) -> Json:
        prompt = sum(result.stats.prompt_tokens for result in results[:: self._n])
        completion = sum(len(result.token_ids) for result in results)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _besides_text(result: Result) -> Json:
    fields = {"reasoning_content": result.thoughts, "tool_calls": [call.to_openai() for call in result.tool_calls]}
    return {name: value for name, value in fields.items() if value}


def _is_withheld(result: Result) -> bool:
    return result.finish_reason == "unmet"
