"""Takes one request from its search to its result."""

import time
from collections.abc import Callable
from dataclasses import replace

from rewardsteer.backends.base import Policy, has_template, takes_tokens, token_backend
from rewardsteer.core.digest import digest
from rewardsteer.core.lease import CacheLease
from rewardsteer.core.result import Candidate, Result, Stats, Update
from rewardsteer.request.guards import guards_allow
from rewardsteer.request.logprobs import token_logprobs
from rewardsteer.request.request import Request
from rewardsteer.request.scoring import check_scorers, score_texts
from rewardsteer.request.searching import Found, find_answer
from rewardsteer.rewards.base import Context
from rewardsteer.rewards.requirements.calls import read_calls
from rewardsteer.search.call_search import ToolChatSearch
from rewardsteer.search.chat_search import ChatSearch
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search
from rewardsteer.search.stream_buffer import StreamBuffer

NO_ANSWER = "an answer: the thought did not end"
THOUGHT_WITHHELD = "The thought did not pass a guard, so it is left out."


async def answer(policy: Policy, request: Request, listener: Callable[[Update], None] | None) -> Result:
    """Run the request's method, repair its answer, and check it. `listener` gets text and events as they come."""
    started = time.perf_counter()
    with CacheLease() as lease:
        search = _new_search(policy, request, lease, listener)
        check_scorers(request.reward, request.requirements, search.context)
        if request.logprobs:
            token_backend(policy, "report log-probabilities")
        prompt_tokens = len((await search.render()).prompt.tokens)
        found = await find_answer(request.method, search)
        draft = found.answer
        result = await _result(request, found.search, found.scored)
        result = _with_calls(result, request, found) if found.has_calls else result
        result = await _with_logprobs(result, request, search, draft)
        result = await _with_guarded_thoughts(result, search, draft)
    usage = (lease.policy.computed, lease.policy.reused, lease.reward.computed, lease.reward.reused)
    stats = Stats(policy.name, prompt_tokens, *usage, time.perf_counter() - started, policy.path)
    if result.satisfied:
        search.stream.show(result.text)
    return replace(result, notes=list(search.context.notes), stats=stats)


def _new_search(
    policy: Policy, request: Request, lease: CacheLease, listener: Callable[[Update], None] | None
) -> Search:
    context = Context(request.conversation, lease, policy, high_is_bad=False, columns=request.columns)
    stream = StreamBuffer(listener, request.sampling.stop, request.requirements, context)
    kind = Search if takes_tokens(policy) else ToolChatSearch if request.conversation.with_tools else ChatSearch
    return kind(policy, request.reward, request.requirements, context, request.sampling, request.seed, stream)


async def _result(request: Request, search: Search, draft: Draft) -> Result:
    """The result with `draft` as its answer. If that misses a requirement, all of it is withheld."""
    await search.standings([draft])  # It is a candidate even if the method never scored it.
    drafts = [draft, *(other for other, _ in search.candidates.ranked() if other.text != draft.text)]
    scores = await score_texts([each.text for each in drafts], search.reward, search.requirements, search.context)
    score = scores[0]
    assert draft.finish_reason is not None
    withheld = not score.satisfied
    unmet = [NO_ANSWER, *score.unmet] if draft.in_thought else score.unmet
    return Result(
        text="" if withheld else draft.text,
        token_ids=[] if withheld else list(draft.tokens),
        parsed=None if unmet else search.requirements.parse(draft.text),
        reward=score.reward,
        rewards=score.rewards,
        finish_reason="unmet" if withheld else draft.finish_reason,
        satisfied=not unmet,
        unmet=unmet,
        attempt=draft.text if withheld else None,
        method=request.method.describe(),
        seed=request.seed,
        thoughts="" if withheld else draft.thoughts,
        candidates=[
            Candidate(each.text, own.reward, own.rewards, own.satisfied, own.unmet, each.finish_reason or "length")
            for each, own in zip(drafts, scores, strict=True)
        ],
        pair=search.candidates.pair(draft, request.conversation, has_template(search.policy)),
        trace=search.trace,
    )


def _with_calls(result: Result, request: Request, found: Found) -> Result:
    """The result for the calls, with them out of its text, and with the thought and text that led to them."""
    result = replace(result, parsed=None, pair=None, unmet=list(dict.fromkeys(result.unmet)))
    if not result.satisfied:
        return replace(result, finish_reason="length") if found.scored.finish_reason == "length" else result
    calls = [
        replace(call, id=f"call_{digest(request.seed, request.conversation.messages, at, call):016x}")
        for at, call in enumerate(read_calls(found.scored.text))
    ]
    answer = found.answer
    return replace(
        result,
        text=answer.text,
        token_ids=list(answer.tokens),
        tool_calls=calls,
        finish_reason="tool_calls",
        thoughts=answer.thoughts,
    )


async def _with_logprobs(result: Result, request: Request, search: Search, draft: Draft) -> Result:
    if not request.logprobs:
        return result
    return replace(
        result, logprobs=await token_logprobs(search, draft, request.top_logprobs) if result.token_ids else []
    )


async def _with_guarded_thoughts(result: Result, search: Search, draft: Draft) -> Result:
    """A thought that fails a guard goes, with its tokens and their log-probabilities. The answer stays."""
    if await guards_allow(result.thoughts, search.requirements, search.context):
        return result
    search.context.notes[THOUGHT_WITHHELD] = None
    start = draft.answer_start
    logprobs = result.logprobs and result.logprobs[start:]
    return replace(result, thoughts="", token_ids=result.token_ids[start:], logprobs=logprobs)
