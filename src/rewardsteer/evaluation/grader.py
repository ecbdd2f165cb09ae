"""The model that grades answers, behind an OpenAI-compatible chat API. No verdict is paid for twice."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rewardsteer.backends.base import ChatReply
from rewardsteer.backends.loading import client_for
from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Message
from rewardsteer.errors import SteerError


class Question(NamedTuple):
    system: str | None
    user: str
    max_tokens: int = 1
    top: int = 0  # ask for the odds of this many first tokens


class Grader:
    def __init__(self, model: str, endpoint: Endpoint, cache: Path) -> None:
        client = client_for(endpoint)
        from rewardsteer.backends.remote.chat_api import ChatApi

        self.model, self._api, self._cache = model, ChatApi(client, model), cache

    def ask(self, questions: Sequence[Question | None]) -> list[ChatReply | None]:
        """None for None, and for a question that the server refuses by itself, as too long for one."""
        return event_loop.run(self._ask_all(questions))

    def check(self, top: int) -> None:
        """One small call, so that a wrong name or key shows before hours of answers."""
        event_loop.run(self._ask_all([Question(None, "Reply with one word.", top=top)], lenient=False))

    async def _ask_all(self, questions: Sequence[Question | None], lenient: bool = True) -> list[ChatReply | None]:
        from tqdm import tqdm

        from rewardsteer.backends.remote.client import RefusedError

        async def answer(question: Question) -> ChatReply | None:
            try:
                return await self._remembered(cache, question)
            except RefusedError as error:
                if not lenient or error.status not in (400, 413, 422, 500):
                    raise
                bar.write(f"No verdict: {error}", file=bar.fp)
                return None
            finally:
                bar.update()

        distinct = [question for question in dict.fromkeys(questions) if question]
        try:
            with (
                closing(sqlite3.connect(self._cache, isolation_level=None)) as cache,
                tqdm(total=len(distinct), desc="Grading", delay=5, mininterval=5) as bar,
            ):
                cache.execute("CREATE TABLE IF NOT EXISTS verdicts (question TEXT PRIMARY KEY, reply TEXT)")
                replies = await event_loop.at_most(self._api.client.limit, map(answer, distinct))
        except sqlite3.Error as error:
            raise SteerError(f"Cannot keep verdicts in {self._cache}: {error}.") from error
        known = dict(zip(distinct, replies, strict=True))
        return [known[question] if question else None for question in questions]

    async def _remembered(self, cache: sqlite3.Connection, question: Question) -> ChatReply:
        key = hashlib.sha256(json.dumps([self.model, *question]).encode()).hexdigest()
        if found := cache.execute("SELECT reply FROM verdicts WHERE question = ?", (key,)).fetchone():
            return ChatReply(**json.loads(found[0]))
        system, user, max_tokens, top = question
        messages = [*([Message("system", system)] if system else []), Message("user", user)]
        # Some servers temper the odds that they report.
        reply = await self._api.ask(messages, max_tokens, top, temperature=1.0 if top else 0.0)
        cache.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", (key, json.dumps(reply._asdict())))
        return reply


def fill(template: str, fields: Mapping[str, str]) -> str:
    """In one pass, so that braces in an answer are never read as fields."""
    return re.sub(r"\{(\w+)\}", lambda match: fields.get(match[1], match[0]), template)
