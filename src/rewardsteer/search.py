"""All that a method can do: render, extend, score, commit and record. It is the same on every backend."""

import asyncio
import hashlib
import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rewardsteer.backends.base import Backend, Row
from rewardsteer.conversation import Conversation
from rewardsteer.draft import Draft, FinishReason, Sampling
from rewardsteer.errors import InputError, SteerError
from rewardsteer.result import Event, Update
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.objective import Objective
from rewardsteer.stops import before_any_stop, find_stop
from rewardsteer.work import Decoding, Tokens


class Search:
    def __init__(
        self,
        backend: Backend,
        objective: Objective | None,
        context: Context,
        sampling: Sampling,
        seed: int,
        listener: Callable[[Update], None] | None,
    ) -> None:
        self.conversation, self.sampling = context.conversation, sampling
        self.trace: list[Event] = []
        self._backend, self._objective, self._ticket, self._listener = backend, objective, context.ticket, listener
        # With the conversation in it, one seed gives unrelated randomness to different prompts.
        self._seed = _digest(seed, [tuple(message) for message in self.conversation.messages])
        self.random = random.Random(self._seed)
        self._committed = ""

    async def render(self, conversation: Conversation | None = None, sampling: Sampling | None = None) -> Draft:
        """An empty answer to the user's conversation, or to another."""
        sampling = sampling or self.sampling
        opening = await asyncio.to_thread(self._backend.chat.open, conversation or self.conversation, sampling.thinking)
        return Draft(opening, sampling, text=opening.prefill, in_thought=opening.in_thought)

    async def extend(self, drafts: Sequence[Draft], tokens: int | None = None, commit: bool = False) -> list[Draft]:
        """Continue the unfinished drafts, in one batch, by up to `tokens` or to their ends.

        With `commit`, which suits one draft only, its text is committed as it comes.
        """
        live = {index: draft for index, draft in enumerate(drafts) if not draft.finished and self.room(draft) > 0}
        rows = [self._row(draft, tokens, commit) for draft in live.values()]
        added = dict(zip(live, await self._backend.generate(rows, self._ticket), strict=True)) if rows else {}
        return [draft if draft.finished else self._grown(draft, added.get(i, ())) for i, draft in enumerate(drafts)]

    async def score(self, drafts: Sequence[Draft]) -> list[float]:
        """The reward of each draft, as an answer to the user's own conversation."""
        if self._objective is None:
            raise InputError("This method scores its answers, so it needs a reward: pass one.")
        return await self._objective.score([Response(draft.text, draft.finished) for draft in drafts])

    def commit(self, text: str) -> None:
        """Promise that the answer starts with `text`, so that a stream can show it."""
        safe = before_any_stop(text, self.sampling.stop)
        if safe.strip() and len(safe) > len(self._committed):  # Blank text may yet turn out to precede a thought.
            self.send(safe)

    def record(self, event: str, **details: Any) -> None:
        """Add to the trace. The details must be plain data."""
        self.trace.append({"event": event, **details})
        if self._listener:
            self._listener(Update(event=self.trace[-1]))

    def room(self, draft: Draft) -> int:
        """How many more tokens the draft may take."""
        return min(draft.sampling.max_tokens, self._backend.chat.context - len(draft.opening.tokens)) - len(
            draft.tokens
        )

    def send(self, text: str) -> None:
        """Stream all of `text` that has not been streamed."""
        if not text.startswith(self._committed):
            raise SteerError("The method changed text that it had committed: commit only what is final.")
        piece, self._committed = text[len(self._committed) :], text
        if piece and self._listener:
            self._listener(Update(text=piece))

    def _row(self, draft: Draft, tokens: int | None, commit: bool) -> Row:
        sampling, room = draft.sampling, self.room(draft)
        decoding = Decoding(
            max_new=room if tokens is None else min(room, tokens),
            end_tokens=self._backend.chat.end_tokens,
            min_new=sampling.min_tokens - len(draft.tokens),
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            key=_digest(self._seed, draft.branch),
            position=len(draft.tokens),
        )
        streams = commit and self._listener is not None
        watch = partial(self._watch, draft, streams) if sampling.stop or streams else None
        return Row(draft.opening.tokens + draft.tokens, decoding, watch)

    def _watch(self, draft: Draft, commit: bool, added: Tokens) -> bool:
        grown = self._grown(draft, added)
        if commit:
            self.commit(grown.text)
        return grown.finished

    def _grown(self, draft: Draft, added: Tokens) -> Draft:
        grown = self._read(draft, draft.tokens + added)
        if grown.finished and draft.sampling.stop:  # The backend may have run past the stop string.
            ends = bisect_left(
                range(len(added)), True, key=lambda n: self._read(draft, draft.tokens + added[:n]).finished
            )
            return self._read(draft, draft.tokens + added[:ends])
        return grown

    def _read(self, draft: Draft, tokens: Tokens) -> Draft:
        chat = self._backend.chat
        text, thoughts, in_thought = chat.read(draft.opening, tokens)
        stop = find_stop(text, draft.sampling.stop, len(draft.opening.prefill))
        reason: FinishReason | None = None
        if stop is not None or (tokens and tokens[-1] in chat.end_tokens):
            reason = "stop"
        elif len(tokens) - len(draft.tokens) >= self.room(draft):
            reason = "length"
        return replace(
            draft, tokens=tokens, text=text[:stop], finish_reason=reason, thoughts=thoughts, in_thought=in_thought
        )


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())
