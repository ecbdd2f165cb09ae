"""Ollama's own chat route. Its OpenAI-compatible one cuts a long prompt without a word, and this one can refuse it."""

from typing import Any

FINGERPRINT = "fp_ollama"
_SHARED = ("model", "messages", "logprobs", "top_logprobs")
_OPTIONS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")


def ollama_request(body: dict[str, Any]) -> dict[str, Any]:
    """The request for /api/chat that says what this one for /chat/completions does."""
    options = {name: body[name] for name in _OPTIONS if name in body} | {"num_predict": body["max_tokens"]}
    shared = {name: value for name, value in body.items() if name in _SHARED}
    form = {"format": body["response_format"]["json_schema"]["schema"]} if "response_format" in body else {}
    return {**shared, **form, "options": options, "stream": False, "truncate": False, "shift": False}


def as_chat_completion(reply: Any) -> dict[str, Any]:
    """A reply from /api/chat, in the shape of one from /chat/completions."""
    message = {"content": reply["message"]["content"], "reasoning": reply["message"].get("thinking")}
    logprobs = {"content": reply.get("logprobs")}
    choice = {"message": message, "finish_reason": reply.get("done_reason"), "logprobs": logprobs}
    return {
        "choices": [choice],
        "usage": {"total_tokens": reply.get("prompt_eval_count", 0) + reply.get("eval_count", 0)},
    }
