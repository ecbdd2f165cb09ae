"""What a method can do on a plain chat API: draw whole answers, and score them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from rewardsteer.backends.base import Chatter
from rewardsteer.core import event_loop
from rewardsteer.core.digest import digest
from rewardsteer.core.stops import find_stop
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search


class ChatSearch(Search):
    async def extend(
        self, drafts: Sequence[Draft], tokens: int | None = None, *, top: int = 0, commit: bool = False
    ) -> list[Draft]:
        if tokens is not None or top:
            self._api.lacks("pause an answer and continue it")
        return await event_loop.together(*map(self._finished, drafts))

    @property
    def _api(self) -> Chatter:
        return cast(Chatter, self.backend)

    async def _finished(self, draft: Draft) -> Draft:
        """One call for each draft, since some servers ignore `n`."""
        sampling, conversation = draft.sampling, draft.prompt.conversation
        if draft.finished:
            return draft
        if conversation is None or draft.text or conversation.raw:
            self._api.lacks("continue a given text")
        if sampling.min_tokens or (draft.is_answer and sampling.thinking is not None):
            self._api.lacks("set min_tokens or thinking")
        reply = await self._api.ask(
            conversation.messages,
            sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=digest(self._seed, draft.branch) % 2**31,
        )
        self.context.lease.policy.computed += reply.tokens
        stop = find_stop(reply.text, sampling.stop, 0)
        return replace(
            draft,
            text=reply.text[:stop],
            thoughts=reply.thoughts,
            in_thought=bool(reply.thoughts) and not reply.text,
            finish_reason="length" if reply.was_cut and stop is None else "stop",
        )
