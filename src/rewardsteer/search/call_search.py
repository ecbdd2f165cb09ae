"""The searches of a request with tools: for its calls, and for its text on a chat API."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from rewardsteer.core.conversation import Conversation
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.stops import find_stop
from rewardsteer.core.tokens import Tokens
from rewardsteer.core.tools import ToolUse
from rewardsteer.errors import InputError
from rewardsteer.rewards.requirements.requirement_set import Requirements
from rewardsteer.search.chat_search import ChatSearch
from rewardsteer.search.draft import Draft
from rewardsteer.search.reader import DraftReader
from rewardsteer.search.search import Search
from rewardsteer.tokenization.call_format import CallFormat
from rewardsteer.tokenization.chat import ANCHOR, Chat, EncodedPrompt
from rewardsteer.tokenization.tool_wording import in_own_words, own_openers


class CallStart(NamedTuple):
    """What all the drafts of a search for calls follow."""

    tokens: Tokens = ()  # any thought and text, and then `begun`
    begun: str = ""  # the start of the first call
    format: CallFormat | None = None  # in which the model goes on by itself; without one, it writes plain JSON


class CallSearch(Search):
    """A search whose answers are tool calls. To methods and rewards, their text is a line of JSON for each call."""

    start = CallStart()

    async def _encode(self, conversation: Conversation, sampling: SamplingParams) -> EncodedPrompt:
        prompt = await super()._encode(conversation, sampling)
        if prompt.calls is None:  # Scratch work has no tools.
            return prompt
        if not self.start.tokens:
            return prompt._replace(prefill="", calls=None)
        tokens = prompt.tokens + self.start.tokens
        if len(tokens) >= self.backend.chat.context:
            raise InputError("The model's context has no room left for a tool call: shorten the prompt.")
        return EncodedPrompt(tokens, anchor=tokens[-ANCHOR:])

    @cached_property
    def _reader(self) -> DraftReader:
        if self.start.format is None:
            return DraftReader(self.backend.chat, self.requirements)
        return _CallReader(self.backend.chat, self.requirements, self.start, self.conversation.tool_use)


class _CallReader(DraftReader):
    """Reads calls in the model's own format. They have no text until they are finished."""

    def __init__(self, chat: Chat, requirements: Requirements, start: CallStart, tool_use: ToolUse) -> None:
        super().__init__(chat, requirements)
        self._start = start
        self._tool_use = tool_use

    def read(self, draft: Draft, tokens: Tokens) -> Draft:
        read = super().read(draft, tokens)
        if not draft.is_answer:
            return read
        return replace(read, text=self._text(read) if read.finished else "")

    def _text(self, draft: Draft) -> str:
        assert self._start.format
        decode = self._chat.tokenizer.decode_marked
        written = self._start.begun + decode(draft.prompt.anchor + draft.tokens)[len(decode(draft.prompt.anchor)) :]
        calls = self._start.format.read(written, self._tool_use.tools) if draft.finish_reason == "stop" else []
        text = "\n".join(call.as_text() for call in calls[: None if self._tool_use.is_parallel else 1])
        return text.encode(errors="replace").decode() or written  # An escape can spell half of a surrogate pair.


class ToolChatSearch(ChatSearch):
    """A search on a chat API, which is told of the tools in our words. An answer ends where a call begins."""

    finds_calls = True

    async def _open(self, conversation: Conversation, sampling: SamplingParams, is_answer: bool) -> Draft:
        return await super()._open(in_own_words(conversation), sampling, is_answer)

    async def _finished(self, draft: Draft) -> Draft:
        whole = await super()._finished(draft)
        tools = self.conversation.tool_use.tools
        at = find_stop(whole.text, own_openers(tools), 0) if tools and self.finds_calls else None
        return whole if at is None else replace(whole, text=whole.text[:at], finish_reason="stop", call_start=0)
