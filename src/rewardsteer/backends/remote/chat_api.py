"""A plain OpenAI-compatible chat API. It writes whole answers, and may give the odds of their first tokens."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from rewardsteer.backends.base import ChatReply, Chatter, Continuation, Row, token_by_token
from rewardsteer.backends.remote.client import Client, RefusedError
from rewardsteer.core.conversation import MAX_CHARACTERS, Conversation, Message
from rewardsteer.core.decoding import Generated
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.errors import InputError, ServerError
from rewardsteer.tokenization.chat import Chat, EncodedPrompt


class ChatApi(Chatter):
    name = "chat API"

    def __init__(self, client: Client, model: str) -> None:
        self.client, self.model = client, model
        self.chat: Chat = _ServersChat(self)
        self.row_cost = min(1.0, 3 / client.limit)
        self._limit_name = "max_tokens"

    async def generate(self, rows: Sequence[Row], lease: CacheLease, usage: Usage) -> list[Generated]:
        self.lacks("work token by token")

    async def logprobs(
        self, continuations: Sequence[Continuation], lease: CacheLease, usage: Usage
    ) -> list[list[float]]:
        return await token_by_token(self, continuations, lease, usage)

    def lacks(self, ability: str) -> NoReturn:
        advice = "use sample or best-of-n on whole answers, or a vLLM, SGLang or llama.cpp server"
        raise InputError(f"This request needs to {ability}, which a plain chat API cannot: {advice}.")

    async def ask(self, messages: Sequence[Message], max_tokens: int, top: int = 0, **sampling: Any) -> ChatReply:
        body = {"model": self.model, "messages": [message._asdict() for message in messages], **sampling}
        body |= {"logprobs": True, "top_logprobs": top} if top else {}
        url, limit_name = f"{self.client.endpoint.api}/chat/completions", self._limit_name
        try:
            answer = await self.client.call(url, body | {limit_name: max_tokens})
        except RefusedError as error:  # Some servers know only the old name, and some models take only the new.
            if limit_name != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
            self._limit_name = "max_completion_tokens"
            answer = await self.client.call(url, body | {self._limit_name: max_tokens})
        with self.client.reading("a chat completion"):
            reply = _read(answer)
        if top and reply.first_odds is None:
            raise ServerError(f"A verdict needs logprobs, and {url} gives none for {self.model}: use another server.")
        return reply


class _ServersChat(Chat):
    """The template and the tokenizer are the server's, so an opening is the conversation itself."""

    has_template = True

    def __init__(self, api: ChatApi) -> None:
        self._api, self.context, self.end_tokens = api, MAX_CHARACTERS, frozenset()

    def __getattr__(self, name: str) -> NoReturn:
        self._api.lacks("work token by token")

    def open(self, conversation: Conversation, thinking: bool | None = None) -> EncodedPrompt:
        return EncodedPrompt((), conversation.prefill, conversation=conversation)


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
