"""The model that grades answers, behind an OpenAI-compatible chat API."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rewardsteer.backends.base import ChatReply
from rewardsteer.backends.loading import client_for
from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Message
from rewardsteer.errors import ModelError
from rewardsteer.evaluation.verdicts import VerdictCache, open_verdicts

log = logging.getLogger("rewardsteer")

THINKING_TOKENS = 4096
# What a server's list of models says of the weights. llama.cpp's "meta" has their size, and vLLM's "root" their path.
IDENTIFYING_FIELDS = ("id", "root", "meta")
REFUSALS_OF_ONE_PROMPT = (400, 413, 422, 500)


class GradingPrompt(NamedTuple):
    """One thing to ask the grader."""

    system: str | None
    user: str
    max_tokens: int = 1
    top: int = 0  # ask for the probabilities of this many first tokens


# Version 0.1.0 checked each grader with one of these, so its caches hold the reply.
RELEASED_CHECKS = [GradingPrompt(None, "Reply with one word.", top=top) for top in (0, 5)]


class Grader:
    """Asks a model for verdicts, and keeps them in the file `cache`. A model that thinks first gets room to."""

    def __init__(self, model: str, endpoint: Endpoint, cache: Path) -> None:
        client = client_for(endpoint)
        from rewardsteer.backends.remote.chat_api import ChatApi

        self.model = model
        self._api = ChatApi(client, model)
        self._cache = cache
        self._identity: str | None = None
        self._inherits = False
        self._thinks = False

    def check(self, sample: GradingPrompt, read: Callable[[ChatReply], object]) -> None:
        """Fail now, and not after hours of answers, if `read` finds no verdict in the reply to an easy `sample`."""
        [reply] = event_loop.run(self._ask_all([sample], refusals=()))
        if reply is None or read(reply) is None:
            said = " ".join((reply.text or reply.thoughts).split())[:80] if reply else ""
            raise ModelError(f"The grader {self.model} gave no verdict on an easy sample ({said!r}): use another.")

    def ask(self, prompts: Sequence[GradingPrompt | None]) -> list[ChatReply | None]:
        """The reply to each prompt. It is None for None, and for a prompt that the server refuses, as too long."""
        return event_loop.run(self._ask_all(prompts, REFUSALS_OF_ONE_PROMPT))

    async def _ask_all(
        self, prompts: Sequence[GradingPrompt | None], refusals: Sequence[int]
    ) -> list[ChatReply | None]:
        from tqdm import tqdm

        from rewardsteer.backends.remote.client import RefusedError

        async def answer(prompt: GradingPrompt) -> ChatReply | None:
            try:
                return await self._remembered(cache, identity, prompt)
            except RefusedError as error:
                if error.status not in refusals:
                    raise
                log.warning("No verdict: %s", error)
                return None
            finally:
                bar.update()

        distinct = [prompt for prompt in dict.fromkeys(prompts) if prompt]
        with (
            open_verdicts(self._cache) as cache,
            tqdm(total=len(distinct), desc="Grading", delay=5, mininterval=5) as bar,
        ):
            identity = await self._identify(cache)
            replies = await event_loop.at_most(self._api.client.limit, map(answer, distinct))
        known = dict(zip(distinct, replies, strict=True))
        return [known[prompt] if prompt else None for prompt in prompts]

    async def _identify(self, cache: VerdictCache) -> str:
        """What tells this grader from others: its name, its server, and what that server says it runs."""
        if self._identity is None:
            identity = json.dumps([self.model, self._api.client.endpoint.api, await self._served()], sort_keys=True)
            if cache.heir(self.model) is None and await self._replies_as_released(cache):
                log.warning("Using the verdicts that were kept under the name %s as this server's.", self.model)
                cache.set_heir(self.model, identity)
            self._inherits = cache.heir(self.model) == identity
            self._identity = identity
        return self._identity

    async def _served(self) -> list[Any]:
        """The server's entry for the model. One that runs a single model may answer to any name."""
        from rewardsteer.backends.remote.client import RefusedError

        client = self._api.client
        try:
            listing = await client.call(f"{client.endpoint.api}/models", retries=min(2, client.endpoint.retries))
        except RefusedError:  # It has no such list, or the key may not read it.
            return []
        cards = listing.get("data") if isinstance(listing, dict) else listing
        with client.reading("a list of models"):
            own = [card for card in cards or () if card.get("id") == self.model or len(cards or ()) == 1]
            return [[card.get(field) for field in IDENTIFYING_FIELDS] for card in own]

    async def _replies_as_released(self, cache: VerdictCache) -> bool:
        """Whether version 0.1.0 kept verdicts under this name, from a server that replied as this one does."""
        for prompt in RELEASED_CHECKS:
            if kept := cache.get(self.model, prompt):
                return _likeliest(kept) == _likeliest(await self._call(prompt))
        return False

    async def _remembered(self, cache: VerdictCache, identity: str, prompt: GradingPrompt) -> ChatReply:
        if kept := cache.get(identity, prompt):
            return kept
        if self._inherits and (kept := cache.get(self.model, prompt)) and not _stopped_in_thought(kept):
            return kept
        reply = await self._reply(prompt)
        cache.put(identity, prompt, reply)
        return reply

    async def _reply(self, prompt: GradingPrompt) -> ChatReply:
        if not self._thinks:
            if not _stopped_in_thought(reply := await self._call(prompt)):
                return reply
            self._thinks = True
        reply = await self._call(prompt._replace(max_tokens=prompt.max_tokens + THINKING_TOKENS, top=0))
        # Its first token is a thought's, so the word that it ends up writing is the whole verdict.
        return reply._replace(first_odds={reply.text.strip(): 1.0} if prompt.top else None)

    async def _call(self, prompt: GradingPrompt) -> ChatReply:
        messages = [*([Message("system", prompt.system)] if prompt.system else []), Message("user", prompt.user)]
        temperature = 1.0 if prompt.top else 0.0  # Some servers temper the probabilities that they report.
        return await self._api.ask(messages, prompt.max_tokens, prompt.top, temperature=temperature)


def _stopped_in_thought(reply: ChatReply) -> bool:
    return reply.was_cut and not reply.text.strip()


def _likeliest(reply: ChatReply) -> str:
    odds = reply.first_odds
    return max(odds, key=odds.__getitem__) if odds else reply.text
