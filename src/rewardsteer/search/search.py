"""All that a method can do: render, extend, score, commit and record. It is the same on every backend."""

import asyncio
import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from rewardsteer.backends.base import Backend, Row
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.decoding import Decoding, Generated, Logprobs
from rewardsteer.core.digest import digest
from rewardsteer.core.result import Event, Update
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.stops import find_stop
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, WeightedSum
from rewardsteer.rewards.requirements.requirement_set import Requirements
from rewardsteer.search.draft import Draft, FinishReason
from rewardsteer.search.pairs import Extremes
from rewardsteer.search.stream_buffer import StreamBuffer

REQUIREMENTS_FIRST = 100.0


class Search:
    def __init__(
        self,
        backend: Backend,
        reward: WeightedSum | None,
        requirements: Requirements,
        context: Context,
        sampling: SamplingParams,
        seed: int,
        stream_buffer: StreamBuffer,
    ) -> None:
        self.backend, self.reward, self.requirements, self.context = backend, reward, requirements, context
        self.conversation, self.sampling, self._stream_buffer = context.conversation, sampling, stream_buffer
        self.trace: list[Event] = []
        self.extremes = Extremes()
        # With the conversation in it, one seed gives unrelated randomness to different prompts.
        self._seed = digest(seed, [tuple(message) for message in self.conversation.messages])
        self.random = random.Random(self._seed)

    async def render(self, conversation: Conversation | None = None, sampling: SamplingParams | None = None) -> Draft:
        """An empty answer to the user's conversation, or to another.

        A draft with `sampling` of its own is scratch work, to which the requirements do not apply.
        """
        own, chat, conversation = sampling or self.sampling, self.backend.chat, conversation or self.conversation
        if sampling is None and self.requirements and chat.has_template and not conversation.raw:
            conversation = await asyncio.to_thread(self.requirements.told, conversation)
        prompt = await asyncio.to_thread(chat.open, conversation, own.thinking)
        return Draft(prompt, own, is_answer=sampling is None, text=prompt.prefill, in_thought=prompt.in_thought)

    async def extend(
        self, drafts: Sequence[Draft], tokens: int | None = None, *, top: int = 0, commit: bool = False
    ) -> list[Draft]:
        """Continue the unfinished drafts, in one batch, by up to `tokens` or to their ends.

        With `top`, their `odds` get that many of the likeliest tokens at each new position. With `commit`, which
        suits one draft only, its text is committed as it comes.
        """
        live = {
            i: draft for i, draft in enumerate(drafts) if not draft.finished and self.room(draft) > 0 and tokens != 0
        }
        rows = [Row(*self._row(draft, tokens, top), self._watcher(draft, commit)) for draft in live.values()]
        added = dict(zip(live, await self._generate(rows), strict=True))
        return [self._grown(draft, added.get(index, Generated(()))) for index, draft in enumerate(drafts)]

    async def peek(self, drafts: Sequence[Draft], top: int, named: Tokens = ()) -> list[Logprobs]:
        """The odds of each unfinished draft's next token."""
        rows = [Row(*self._row(draft, 1, top, named)) for draft in drafts]
        return [generated.logprobs[0] for generated in await self._generate(rows)]

    def branch(self, draft: Draft, length: int, tokens: Tokens = ()) -> Draft:
        """The first `length` tokens of a draft, and then `tokens`."""
        return self._read(replace(draft, odds=draft.odds[:length]), draft.tokens[:length] + tokens)

    async def score(self, drafts: Sequence[Draft], penalty: float = REQUIREMENTS_FIRST) -> list[float]:
        """The reward of each draft as an answer to the user's own conversation, less `penalty` for each requirement
        that it wholly misses."""
        if self.reward is None and not self.requirements:
            raise InputError("This method scores its answers, so it needs a reward: pass one.")
        responses = [draft.response for draft in drafts]
        rewards = await self.reward.evaluate(responses, self.context) if self.reward else [0.0] * len(drafts)
        shortfalls = await self.requirements.shortfalls(responses, self.context)
        for draft, reward, shortfall in zip(drafts, rewards, shortfalls, strict=True):
            if draft.finish_reason == "stop" and draft.is_answer and draft.text.strip():
                self.extremes.add(draft.text, reward, shortfall)
        return [reward - penalty * shortfall for reward, shortfall in zip(rewards, shortfalls, strict=True)]

    @property
    def best_score(self) -> float:
        """No draft scores more than this."""
        return self.reward.bounds[1] if self.reward else 0.0

    def commit(self, text: str) -> None:
        """Promise that the answer starts with `text`, so that a stream can show it."""
        self._stream_buffer.commit(text)

    def record(self, event: str, **details: Any) -> None:
        """Add to the trace. The details must be plain data."""
        self.trace.append({"event": event, **details})
        if self._stream_buffer.listener:
            self._stream_buffer.listener(Update(event=self.trace[-1]))

    def noise(self, *key: int | str) -> float:
        """Gumbel noise that depends on the seed and `key` alone."""
        return -math.log(-math.log(((digest(self._seed, key) >> 12) + 0.5) / 2**52))

    def room(self, draft: Draft) -> int:
        """How many more tokens the draft may take."""
        return min(draft.sampling.max_tokens, self.backend.chat.context - len(draft.prompt.tokens)) - len(draft.tokens)

    async def _generate(self, rows: list[Row]) -> list[Generated]:
        return await self.backend.generate(rows, self.context.lease, self.context.lease.policy) if rows else []

    def _row(self, draft: Draft, tokens: int | None, top: int, named: Tokens = ()) -> tuple[Tokens, Decoding]:
        sampling, room = draft.sampling, self.room(draft)
        return draft.prompt.tokens + draft.tokens, Decoding(
            max_new=room if tokens is None else min(room, tokens),
            end_tokens=self.backend.chat.end_tokens,
            min_new=sampling.min_tokens - len(draft.tokens),
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            key=digest(self._seed, draft.branch),
            position=len(draft.tokens),
            forbidden=self._banned_tokens if draft.is_answer else frozenset(),
            report_top=top,
            report_named=named,
        )

    @cached_property
    def _banned_tokens(self) -> frozenset[int]:
        return self.requirements.banned_tokens(self.backend.chat.tokenizer)

    def _can_stop_early(self, draft: Draft) -> bool:
        return bool(draft.sampling.stop) or (draft.is_answer and self.requirements.word_limit < math.inf)

    def _watcher(self, draft: Draft, commit: bool) -> "partial[bool] | None":
        streams = commit and self._stream_buffer.listener is not None
        return partial(self._watch, draft, streams) if streams or self._can_stop_early(draft) else None

    def _watch(self, draft: Draft, commit: bool, added: Tokens) -> bool:
        grown = self._grown(draft, Generated(added))
        if commit:
            self.commit(grown.text)
        return grown.finished

    def _grown(self, draft: Draft, new: Generated) -> Draft:
        if draft.finished:
            return draft
        tokens, start = draft.tokens + new.tokens, len(draft.tokens)
        grown = self._read(draft, tokens)
        if grown.finished and self._can_stop_early(draft):  # The backend may have run past the end.
            end = bisect_left(range(len(tokens)), True, start, key=lambda n: self._read(draft, tokens[:n]).finished)
            grown = self._read(draft, tokens[:end])
        odds = draft.odds + (None,) * (start - len(draft.odds)) + new.logprobs if new.logprobs else draft.odds
        return replace(grown, odds=odds[: len(grown.tokens)])

    def _read(self, draft: Draft, tokens: Tokens) -> Draft:
        chat = self.backend.chat
        text, thoughts, in_thought = chat.read(draft.prompt, tokens)
        stop = find_stop(text, draft.sampling.stop, len(draft.prompt.prefill))
        reason: FinishReason | None = None
        if stop is not None or (tokens and tokens[-1] in chat.end_tokens):
            reason = "stop"
        elif len(tokens) - len(draft.tokens) >= self.room(draft) or (
            draft.is_answer and self.requirements.overrun(text)
        ):
            reason = "length"
        return replace(
            draft, tokens=tokens, text=text[:stop], finish_reason=reason, thoughts=thoughts, in_thought=in_thought
        )
