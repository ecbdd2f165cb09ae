"""What a method can do on a plain chat API: draw whole answers, and score them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rewardsteer.backends.base import ChatReply, beyond_chat_api, takes_tokens
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.digest import digest
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.stops import find_stop
from rewardsteer.search.draft import Draft
from rewardsteer.search.reader import DraftTest
from rewardsteer.search.search import Search
from rewardsteer.tokenization.chat import EncodedPrompt

_NEUTRAL = {"min_tokens": 0, "repetition_penalty": 1, "thinking": None, "thinking_budget": None}


class ChatSearch(Search):
    """A search whose drafts are either empty or finished, and have no tokens."""

    def hint(self, conversation: Conversation, rephrased: bool) -> str:
        """What the policy is told of the requirements, those that a filter would have met in silence included."""
        hint = super().hint(conversation, rephrased)
        more = (each.server_instruction for each in self.requirements.items)
        return " ".join([hint, *(said for said in more if said and said not in hint)]).strip()

    async def extend(
        self,
        drafts: Sequence[Draft],
        tokens: int | None = None,
        *,
        top: int = 0,
        commit: bool = False,
        until: DraftTest | None = None,
    ) -> list[Draft]:
        """Each draft as a whole answer."""
        if tokens is not None or top:
            raise beyond_chat_api("pause an answer and continue it")
        return await event_loop.together(*map(self._finished, drafts))

    async def _open(self, conversation: Conversation, sampling: SamplingParams, is_answer: bool) -> Draft:
        for name, neutral in _NEUTRAL.items() if is_answer else ():
            if getattr(sampling, name) != neutral:
                raise beyond_chat_api(f"set {name}")
        for each in self.requirements.items if is_answer else ():
            if each.fixes_form and not each.server_format:
                self.context.notes[f"A chat API cannot enforce {each.name}, so answers were only checked."] = None
        return Draft(EncodedPrompt((), conversation=conversation), sampling, is_answer=is_answer)

    async def _finished(self, draft: Draft) -> Draft:
        """One call for each draft, since some servers ignore `n`."""
        if draft.finished:
            return draft
        assert draft.prompt.conversation and not takes_tokens(self.policy)
        if draft.text or draft.prompt.conversation.prefill or draft.prompt.conversation.raw:
            raise beyond_chat_api("continue a given text")
        forms = (each.server_format for each in self.requirements.items if each.server_format and draft.is_answer)
        form = next(forms, None)
        fields = self._sampling_fields(draft)
        if form:
            fields["response_format"] = form.response_format()
        reply = await self.policy.ask(draft.prompt.conversation.messages, draft.sampling.max_tokens, **fields)
        self.context.lease.policy.computed += reply.tokens
        for name in reply.left_out:
            self.context.notes[f"The chat API does not take {name}, so the answer was drawn without it."] = None
        if form:
            with suppress(ValueError, LookupError, TypeError, RecursionError):  # The final check judges other text.
                reply = reply._replace(text=form.read(reply.text))
        return _with_reply(draft, reply)

    def _sampling_fields(self, draft: Draft) -> dict[str, Any]:
        sampling = draft.sampling
        seed = digest(self._seed, draft.branch) % 2**31
        rare = {
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "chat_template_kwargs": sampling.chat_template_kwargs,
        }
        given = {name: value for name, value in rare.items() if value}
        return {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": seed, **given}


def _with_reply(draft: Draft, reply: ChatReply) -> Draft:
    stop = find_stop(reply.text, draft.sampling.stop, 0)
    return replace(
        draft,
        text=reply.text[:stop],
        thoughts=reply.thoughts,
        in_thought=bool(reply.thoughts) and not reply.text,
        finish_reason="length" if reply.was_cut and stop is None else "stop",
    )
