"""A plain OpenAI-compatible chat API. It writes whole answers, and may give the odds of their first tokens."""

import math
import re
from collections.abc import Sequence
from typing import Any

from rewardsteer.backends.base import ChatReply
from rewardsteer.backends.remote import ollama
from rewardsteer.backends.remote.client import Client, RefusedError
from rewardsteer.core.conversation import Message
from rewardsteer.errors import ServerError

OPTIONAL_FIELDS = ("seed", "temperature", "top_p")
UNSUPPORTED = re.compile("unsupported|not support|unknown|unrecognized|not permitted", re.IGNORECASE)


class ChatApi:
    """A model behind /chat/completions, as a `ChatBackend`."""

    name = "chat API"
    path = ""
    chat = None

    def __init__(self, client: Client, model: str) -> None:
        self.client = client
        self.model = model
        self.row_cost = min(1.0, 3 / client.limit)
        self._url = f"{client.endpoint.api}/chat/completions"
        self._limit_name = "max_tokens"
        self._refused: set[str] = set()
        self._is_ollama = False

    async def ask(self, messages: Sequence[Message], max_tokens: int, top: int = 0, **fields: Any) -> ChatReply:
        """One answer, with the `top` likeliest first tokens. Optional fields that the server refuses are left out."""
        body: dict[str, Any] = {"model": self.model, "messages": [message._asdict() for message in messages]}
        body |= {name: value for name, value in fields.items() if _field_key(name, value) not in self._refused}
        body |= {self._limit_name: max_tokens} | ({"logprobs": True, "top_logprobs": top} if top else {})
        while True:
            try:
                answer = await self._complete(body)
                break
            except RefusedError as error:
                if error.status not in (400, 422) or not self._give_way(body, str(error)):
                    raise
        with self.client.reading("a chat completion"):
            reply = _read(answer)
        if top and reply.first_odds is None:
            where = f"{self._url} gives none for {self.model}"
            raise ServerError(f"A verdict needs logprobs, and {where}: use another server.")
        return reply._replace(left_out=[name for name in fields if name not in body])

    async def _complete(self, body: dict[str, Any]) -> Any:
        """Ollama shows itself in its first reply, which is not used, since its prompt may have been cut."""
        if not self._is_ollama:
            answer = await self.client.call(self._url, body)
            if not isinstance(answer, dict) or answer.get("system_fingerprint") != ollama.FINGERPRINT:
                return answer
        try:
            reply = await self.client.call(f"{self.client.endpoint.root}/api/chat", ollama.ollama_request(body))
        except RefusedError as error:
            if self._is_ollama or error.status not in (404, 405):
                raise
            return answer  # A gateway has passed on Ollama's reply, and has no such route.
        self._is_ollama = True
        with self.client.reading("a chat reply"):
            return ollama.as_chat_completion(reply)

    def _give_way(self, body: dict[str, Any], complaint: str) -> bool:
        """Change `body` as the server's complaint suggests, and say whether that was possible."""
        if "max_tokens" in body and "max_completion_tokens" in complaint:  # Some models take only the newer name.
            self._limit_name = "max_completion_tokens"
            body[self._limit_name] = body.pop("max_tokens")
            return True
        if "response_format" in body and re.search("response_format|schema", complaint, re.IGNORECASE):
            asked = body.pop("response_format")
            if asked["json_schema"]["strict"]:  # OpenAI's strict mode takes no optional properties.
                body["response_format"] = asked | {"json_schema": asked["json_schema"] | {"strict": False}}
            return True
        refused = [name for name in OPTIONAL_FIELDS if name in body and name in complaint]
        if not refused or not UNSUPPORTED.search(complaint):
            return False
        for name in refused:
            self._refused.add(_field_key(name, body.pop(name)))
        return True


def _field_key(name: str, value: object) -> str:
    """A server may refuse one temperature and take another."""
    return f"{name}={value}" if name == "temperature" else name


def _read(answer: Any) -> ChatReply:
    [choice] = answer["choices"]
    message = choice["message"]
    text, thoughts = message.get("content") or "", message.get("reasoning_content") or message.get("reasoning") or ""
    if text.lstrip().startswith("<think>"):
        thoughts, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
    positions = (choice.get("logprobs") or {}).get("content")
    first = None if positions is None and text else _first_odds(positions or [])
    tokens = (answer.get("usage") or {}).get("total_tokens") or 0
    return ChatReply(
        text.lstrip() if thoughts else text, thoughts.strip(), choice["finish_reason"] == "length", first, tokens
    )


def _first_odds(positions: list[Any]) -> dict[str, float]:
    odds: dict[str, float] = {}
    for position in sorted(positions, key=lambda position: not position["token"].strip())[:1]:
        for rival in position["top_logprobs"]:
            odds[rival["token"].strip()] = odds.get(rival["token"].strip(), 0) + math.exp(rival["logprob"])
    return odds
