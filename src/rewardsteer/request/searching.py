"""Runs a request's method: on the answer's text, and on its tool calls if the model makes any.

Whether to call is the model's own choice, since rewards and requirements that were made for prose cannot judge that.
"""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from rewardsteer.backends.base import takes_tokens
from rewardsteer.errors import SteerError
from rewardsteer.methods.adaptive import Adaptive
from rewardsteer.methods.base import Method
from rewardsteer.methods.sample import Sample
from rewardsteer.request.guards import guards_allow, is_guard, reads_calls
from rewardsteer.rewards.requirements.base import Requirement
from rewardsteer.rewards.requirements.calls import CallSchema, OnArguments, ValidCalls, read_calls
from rewardsteer.rewards.requirements.requirement_set import Requirements
from rewardsteer.search.call_search import CallSearch, CallStart, ToolChatSearch
from rewardsteer.search.draft import Draft
from rewardsteer.search.repair import repair
from rewardsteer.search.search import Search
from rewardsteer.search.stream_buffer import StreamBuffer
from rewardsteer.tokenization.tool_wording import CALL_AS_JSON, OWN_FORMAT

PREAMBLE = 64  # tokens of text after which a first sample is taken not to lead to a call
LEAST_ROOM = 8  # tokens, below which no call is begun
NAMING = 48  # tokens within which a call names its tool
UNKNOWN_TOOL = "The model wanted a tool that it does not have, so it answered without tools."
REPEATED = "The model only repeated a call whose result it has, so it answered without tools."


class Found(NamedTuple):
    """An answer, with all its tokens, and the draft that is scored and the search that found it.

    The two drafts are the same, unless the answer calls tools. The scored one then holds the calls.
    """

    answer: Draft
    scored: Draft
    search: Search

    @property
    def has_calls(self) -> bool:
        """Whether the answer ends in tool calls, valid or not."""
        return self.answer is not self.scored


async def find_answer(method: Method, search: Search) -> Found:
    """The method's answer, repaired where it misses a requirement."""
    draft = await _up_to_call(method, search) or await _run(method, search)
    if not draft.opens_call:
        return Found(draft, draft, search)
    if await _wants_unknown_tool(search, draft):
        return await _answer_without_tools(method, search, draft, UNKNOWN_TOOL)
    found = await _find_calls(method, search, await _with_guarded_text(search, draft))
    return await _answer_without_tools(method, search, draft, REPEATED) if _only_repeats(found) else found


async def _answer_without_tools(method: Method, search: Search, opened: Draft, why: str) -> Found:
    """A new answer with no tools on offer, or the text before the call if a stream may have shown that."""
    search.context.notes[why] = None
    search.withdraw_tools()
    if opened.is_answer and opened.text.strip():
        return Found(opened, opened, search)
    return await find_answer(method, search)


async def _run(method: Method, search: Search) -> Draft:
    try:
        draft = await method.run(search)
        if not isinstance(draft, Draft) or not draft.finished:
            raise SteerError(f"{type(method).__name__}.run must return a finished draft.")
        search.stream.keep_promise(draft.text)
        if search.requirements and takes_tokens(search.policy) and not draft.opens_call:
            return await repair(search, draft, method.redraws)
        return draft
    finally:
        search.stream.stop_checking()


async def _up_to_call(method: Method, search: Search) -> Draft | None:
    """One unsteered answer up to its call, if a call is required or that answer makes one."""
    tool_use = search.conversation.tool_use
    if not tool_use.tools or (not tool_use.is_required and _starts_unsteered(method, search)):
        return None
    start = await search.render(sampling=search.sampling)
    if tool_use.is_required:
        return await _up_to_answer(search, start)
    [sample] = await search.extend([start], until=lambda draft: len(draft.tokens) - draft.answer_start > PREAMBLE)
    return sample if sample.opens_call else None


def _starts_unsteered(method: Method, search: Search) -> bool:
    """Then the method's own first answer shows whether the model calls, and a stream need not wait for another."""
    is_single = isinstance(method, Sample | Adaptive) and search.reward is None
    return is_single and all(map(is_guard, search.requirements.items))


async def _up_to_answer(search: Search, draft: Draft) -> Draft:
    """The model's thought, if it has one, with a call about to begin where its answer would."""
    if draft.prompt.may_think:
        [draft] = await search.extend([draft], until=lambda draft: not draft.in_thought)
    if draft.opens_call or (draft.in_thought and draft.finish_reason == "length"):
        return replace(draft, text="")
    has_thought = draft.answer_start and not draft.in_thought
    before = search.backend.chat.before_header(draft.tokens[: draft.answer_start]) if has_thought else ()
    return replace(draft, text="", finish_reason="stop", in_thought=False, call_start=len(before))


async def _wants_unknown_tool(search: Search, opened: Draft) -> bool:
    """Whether a model that was told of tools in our words makes one up. A grammar would turn that into a wrong call."""
    tool_use = search.conversation.tool_use
    finder = opened.prompt.calls
    if tool_use.is_required or finder is None or finder.format is not OWN_FORMAT:
        return False

    def names_tool(draft: Draft) -> bool:
        return any(tool.name in draft.text[len(opened.text) :] for tool in tool_use.tools)

    greedy = replace(opened.sampling, temperature=0, stop=())
    free = search.branch(Draft(opened.prompt._replace(calls=None), greedy, is_answer=False), 0, opened.tokens)
    [free] = [free] if names_tool(free) else await search.extend([free], NAMING, until=names_tool)
    return not names_tool(free) and free.finish_reason != "length"


def _only_repeats(found: Found) -> bool:
    """Whether a model that was not trained on tools asks again for what it has just been told, as it would for ever."""
    conversation = found.search.conversation
    finder = found.answer.prompt.calls
    if conversation.tool_use.is_required or (finder and finder.format is not OWN_FORMAT):
        return False
    made = [replace(call, id="") for step in conversation.last_steps for call in step.calls]
    calls = read_calls(found.scored.text)
    return bool(calls) and all(call in made for call in calls)


async def _with_guarded_text(search: Search, opened: Draft) -> Draft:
    """If the text before a call fails a guard, the call goes on from as much of it as a stream may have shown."""
    prefill = len(opened.prompt.prefill)
    texts = {opened.text, opened.text[prefill:]} if opened.text[prefill:].strip() else ()
    if all([await guards_allow(text, search.requirements, search.context, reads_calls) for text in texts]):
        return opened
    kept = max(await search.stream.floor(), prefill)
    call_start = len(search.cut(opened, kept).tokens) if opened.tokens else 0
    return replace(opened, text=opened.text[:kept], call_start=call_start)


async def _find_calls(method: Method, search: Search, opened: Draft) -> Found:
    """In the model's own format where that can be read, and as JSON by construction where that gives no valid call."""
    tool_use = search.conversation.tool_use
    valid = ValidCalls(tool_use.allowed)
    start = _start_after(search, opened)
    if start.tokens and search.room(replace(opened, tokens=start.tokens)) < LEAST_ROOM:
        cut_off = replace(opened, finish_reason="length", call_start=None)
        return Found(cut_off, replace(cut_off, text=""), _call_search(search, Requirements([valid]), start, 0))
    if start.format:
        found = await _search_calls(method, search, opened, start, valid)
        if valid.accepts(found.scored.text) or (found.scored.finish_reason == "length" and not tool_use.is_required):
            return found
        start = CallStart()
    schema = await asyncio.to_thread(CallSchema, tool_use.allowed, "" if start.tokens else _ask_for_json(tool_use.only))
    return await _search_calls(method, search, opened, start, valid, schema)


def _start_after(search: Search, opened: Draft) -> CallStart:
    """Where calls go on from. It is nowhere on a chat API, and for a format that nothing can read."""
    format = opened.prompt.calls.format if opened.prompt.calls else None
    only = search.conversation.tool_use.only
    if format is OWN_FORMAT:
        begun = f"{OWN_FORMAT.tag}\n"
    elif format and format.parsers:
        begun = format.opening + only if only else format.tag or format.opening
    else:
        return CallStart()
    tokenizer = search.backend.chat.tokenizer
    before = opened.tokens[: opened.call_start]
    begun = begun.lstrip() if tokenizer.decode_marked(before[-1:]).isspace() else begun
    return CallStart(before + tokenizer.encode_marked(begun), begun, format if format.parsers else None)


def _ask_for_json(only: str | None) -> str:
    return f"Call {only or 'a tool'}. Reply with nothing but the call as JSON: {CALL_AS_JSON}"


async def _search_calls(method: Method, search: Search, opened: Draft, start: CallStart, *form: Requirement) -> Found:
    tools = search.conversation.tool_use.tools
    guards = [OnArguments(each, tools) for each in search.requirements.items if reads_calls(each)]
    before = start.tokens or opened.tokens[: opened.call_start]
    calls = _call_search(search, Requirements([*form, *guards]), start, len(before))
    draft = await _run(method, calls)
    return Found(replace(opened, tokens=before + draft.tokens), draft, calls)


def _call_search(search: Search, requirements: Requirements, start: CallStart, spent: int) -> Search:
    """Stop strings and penalties are for prose, and the model has had its time to think."""
    sampling = replace(
        search.sampling,
        max_tokens=max(1, search.sampling.max_tokens - spent),
        min_tokens=0,
        stop=(),
        repetition_penalty=1.0,
        frequency_penalty=0.0,
        presence_penalty=0.0,
        thinking=False if takes_tokens(search.policy) and not start.tokens else search.sampling.thinking,
    )
    stream = StreamBuffer(search.stream.listener, (), requirements, search.context)
    parts = (search.policy, search.reward, requirements, search.context, sampling, search.seed, stream)
    calls: Search
    if takes_tokens(search.policy):
        calls = CallSearch(*parts)
        calls.start = start
    else:
        calls = ToolChatSearch(*parts)
        calls.finds_calls = False
    calls.trace = search.trace
    return calls
