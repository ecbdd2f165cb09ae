"""All that a method can do: render, extend, score, commit and record."""

import asyncio
import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from rewardsteer.backends.base import Backend, Continuation, Policy, Row, has_template, token_backend
from rewardsteer.backends.preparing import generate_prepared
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.decoding import Decoding, Generated, Logprobs
from rewardsteer.core.digest import digest
from rewardsteer.core.penalties import Penalties
from rewardsteer.core.result import Event, Update
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.token_filter import TokenFilter
from rewardsteer.core.tokens import Tokens
from rewardsteer.core.tools import NO_TOOLS
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, WeightedSum
from rewardsteer.rewards.requirements.base import Requirement
from rewardsteer.rewards.requirements.requirement_set import Requirements
from rewardsteer.search.candidates import Candidates, Standing, final_rank
from rewardsteer.search.draft import Draft
from rewardsteer.search.reader import DraftReader, DraftTest, Follower
from rewardsteer.search.stream_buffer import StreamBuffer
from rewardsteer.tokenization.chat import EncodedPrompt

SHORTFALL_PENALTY = 100.0


class Search:
    """One request's view of its policy and rewards, which a method's `run` is given. It is alike on every backend."""

    def __init__(
        self,
        policy: Policy,
        reward: WeightedSum | None,
        requirements: Requirements,
        context: Context,
        sampling: SamplingParams,
        seed: int,
        stream: StreamBuffer,
    ) -> None:
        self.policy = policy
        self.reward = reward
        self.requirements = requirements
        self.context = context
        self.conversation = context.conversation.for_policy
        self.sampling = sampling
        self.seed = seed
        self.stream = stream
        self.trace: list[Event] = []
        self.candidates = Candidates()
        # With the conversation in it, one seed gives unrelated randomness to different prompts.
        self._seed = digest(seed, [tuple(message) for message in context.conversation.messages])
        self.random = random.Random(self._seed)
        self._rendered: dict[tuple[Conversation, bool], Draft] = {}

    @property
    def backend(self) -> Backend:
        """The policy, for work on tokens. A chat API cannot do that, so there this raises an `InputError`."""
        return token_backend(self.policy)

    async def render(
        self,
        conversation: Conversation | None = None,
        sampling: SamplingParams | None = None,
        *,
        rephrased: bool = False,
    ) -> Draft:
        """An empty answer to the user's conversation, or to another, with the requirements stated to the policy.

        `rephrased` states them in other words. A draft with `sampling` of its own is scratch work, to which they
        do not apply.
        """
        conversation = conversation or self.conversation
        if sampling is not None:
            return await self._open(conversation, sampling, is_answer=False)
        if (conversation, rephrased) not in self._rendered:
            self._rendered[conversation, rephrased] = await self._open_with_hint(conversation, rephrased)
        return self._rendered[conversation, rephrased]

    def hint(self, conversation: Conversation, rephrased: bool) -> str:
        """What the policy is told of the requirements. A model that only continues text cannot be told."""
        can_be_told = has_template(self.policy) and not conversation.raw
        return self.requirements.hint(conversation, rephrased) if can_be_told else ""

    async def extend(
        self,
        drafts: Sequence[Draft],
        tokens: int | None = None,
        *,
        top: int = 0,
        commit: bool = False,
        until: DraftTest | None = None,
    ) -> list[Draft]:
        """Continue the unfinished drafts, in one batch, by up to `tokens` or to their ends.

        With `top`, their `odds` get that many of the likeliest tokens at each new position. With `commit`, which
        suits one draft only, its text is committed as it comes. A draft pauses at the first token that `until` accepts.
        """
        grown = list(drafts)
        live = [at for at, draft in enumerate(drafts) if not draft.finished and self.room(draft) > 0 and tokens != 0]
        followers = [self._follower(drafts[at], commit, until) for at in live]
        rows = [Row(*self._row(drafts[at], tokens, top), each) for at, each in zip(live, followers, strict=True)]
        for at, follower, new in zip(live, followers, await self._generate(rows), strict=True):
            grown[at] = self._grown(drafts[at], new, follower)
            if commit and follower is None:
                self.commit(grown[at].text)
        return grown

    async def peek(self, drafts: Sequence[Draft], top: int, named: Tokens = ()) -> list[Logprobs]:
        """The log-probabilities of each unfinished draft's next token: the `top` likeliest, and the `named` ones."""
        rows = [Row(*self._row(draft, 1, top, named)) for draft in drafts]
        return [generated.logprobs[0] for generated in await self._generate(rows)]

    async def logprobs(self, drafts: Sequence[Draft]) -> list[list[float]]:
        """The log-probability of each of the drafts' tokens, as an answer to the user's own words with no hint."""
        own = await self.render(sampling=self.sampling)
        continuations = [Continuation(own.prompt.tokens, draft.tokens) for draft in drafts]
        return await self.backend.logprobs(continuations, self.context.lease, self.context.lease.policy)

    def branch(self, draft: Draft, length: int, tokens: Tokens = ()) -> Draft:
        """The first `length` tokens of a draft, and then `tokens`."""
        return self._reader.read(replace(draft, odds=draft.odds[:length]), draft.tokens[:length] + tokens)

    def cut(self, draft: Draft, characters: int) -> Draft:
        """The shortest start of a draft that has all its thoughts and that many characters of its text."""

        def is_enough(length: int) -> bool:
            start = self.branch(draft, length)
            return len(start.text) >= characters and not start.in_thought and start.thoughts == draft.thoughts

        return self.branch(draft, bisect_left(range(len(draft.tokens)), True, key=is_enough))

    def room(self, draft: Draft) -> int:
        """How many more tokens the draft may take."""
        return self._reader.room(draft)

    async def token_filters(self, draft: Draft, requirements: Sequence[Requirement]) -> list[TokenFilter]:
        """The filters that these requirements give for answers to the draft's prompt."""
        limits = self.requirements.answer_limits(draft.sampling, self.room(draft) + len(draft.tokens))
        found = [await each.token_filter(draft.prompt, limits, self.context) for each in requirements]
        return [each for each in found if each is not None]

    async def standings(self, drafts: Sequence[Draft]) -> list[Standing]:
        """How each draft meets the requirements, and its reward as an answer to the user's own conversation."""
        responses = [draft.response for draft in drafts]
        rewards = await self.reward.evaluate(responses, self.context) if self.reward else [0.0] * len(drafts)
        shortfalls = await self.requirements.shortfalls(responses, self.context)
        standings = [Standing(-shortfall, reward) for shortfall, reward in zip(shortfalls, rewards, strict=True)]
        for draft, standing in zip(drafts, standings, strict=True):
            self.candidates.add(draft, standing)
        return standings

    async def score(self, drafts: Sequence[Draft]) -> list[float]:
        """Each draft's reward. One that misses a requirement is lowered below all of `drafts` that meet them."""
        if self.reward is None and not self.requirements:
            raise InputError("This method scores its answers, so it needs a reward: pass one.")
        standings = await self.standings(drafts)
        rewards = [standing.reward for standing in standings]
        spread = max(rewards, default=0) - min(rewards, default=0)
        return [reward + SHORTFALL_PENALTY * met - 2 * spread if met else reward for met, reward in standings]

    async def best(self, answers: Sequence[Draft]) -> Draft:
        """The first of the best finished answers: by requirements, then a complete one, then by reward."""
        return max(zip(answers, await self.standings(answers), strict=True), key=lambda each: final_rank(*each))[0]

    @property
    def best_score(self) -> float:
        """No draft scores more than this."""
        return self.reward.bounds[1] if self.reward else 0.0

    def commit(self, text: str) -> None:
        """Promise that the answer starts with `text`, so that a stream can show it."""
        self.stream.commit(text)

    def record(self, event: str, **details: Any) -> None:
        """Add to the trace. The details must be plain data."""
        self.trace.append({"event": event, **details})
        if self.stream.listener:
            self.stream.listener(Update(event=self.trace[-1]))

    def withdraw_tools(self) -> None:
        """Start afresh with no tools on offer. Earlier calls and their results stay in the conversation."""
        self.conversation = replace(self.conversation, tool_use=NO_TOOLS)
        self.candidates = Candidates()

    def noise(self, *key: int | str) -> float:
        """Gumbel noise that depends on the seed and `key` alone."""
        return -math.log(-math.log(((digest(self._seed, key) >> 12) + 0.5) / 2**52))

    async def _open_with_hint(self, conversation: Conversation, rephrased: bool) -> Draft:
        if hint := self.hint(conversation, rephrased):
            separator = "\n\n" if "\n" in conversation.instruction.strip() else " "
            hinted = conversation.with_instruction(f"{conversation.instruction.rstrip()}{separator}{hint}")
            with suppress(InputError):  # The prompt may fit the context only without it.
                return await self._open(hinted, self.sampling, is_answer=True)
        return await self._open(conversation, self.sampling, is_answer=True)

    async def _open(self, conversation: Conversation, sampling: SamplingParams, is_answer: bool) -> Draft:
        prompt = await self._encode(conversation, sampling)
        thinking = self.backend.chat.thinking_filters(prompt, sampling)
        draft = Draft(prompt, sampling, 0, is_answer, thinking, text=prompt.prefill, in_thought=prompt.in_thought)
        if not is_answer:
            return draft
        masks = await self.token_filters(draft, [each for each in self.requirements.items if not each.filters_last])
        penalties = Penalties(sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        return replace(draft, filters=(*thinking, *masks, *penalties.filters()), forbidden=self._forbidden)

    async def _encode(self, conversation: Conversation, sampling: SamplingParams) -> EncodedPrompt:
        variables = sampling.chat_template_kwargs
        return await asyncio.to_thread(self.backend.chat.open, conversation, sampling.thinking, variables)

    @cached_property
    def _reader(self) -> DraftReader:
        return DraftReader(self.backend.chat, self.requirements)

    @cached_property
    def _forbidden(self) -> frozenset[int]:
        return self.requirements.forbidden_tokens(self.backend.chat.tokenizer)

    async def _generate(self, rows: list[Row]) -> list[Generated]:
        return await generate_prepared(self.backend, rows, self.context.lease, self.context.lease.policy)

    def _row(self, draft: Draft, tokens: int | None, top: int, named: Tokens = ()) -> tuple[Tokens, Decoding]:
        sampling = draft.sampling
        room = self.room(draft)
        return draft.prompt.tokens + draft.tokens, Decoding(
            max_new=room if tokens is None else min(room, tokens),
            end_tokens=self.backend.chat.end_tokens,
            min_new=sampling.min_tokens - len(draft.tokens),
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            key=digest(self._seed, draft.branch),
            position=len(draft.tokens),
            forbidden=draft.forbidden,
            filters=draft.filters,
            report_top=top,
            report_named=named,
        )

    def _follower(self, draft: Draft, commit: bool, until: DraftTest | None) -> Follower | None:
        if until or (commit and self.stream.listener) or self._reader.ends_by_text(draft):
            return Follower(self._reader, draft, until, self.commit if commit else None)
        return None

    def _grown(self, draft: Draft, new: Generated, follower: Follower | None) -> Draft:
        if follower:
            follower(new.tokens)
        grown = follower.draft if follower else self._reader.read(draft, draft.tokens + new.tokens)
        if not new.logprobs:
            return grown
        odds = draft.odds + (None,) * (len(draft.tokens) - len(draft.odds)) + new.logprobs
        return replace(grown, odds=odds[: len(grown.tokens)])
