"""Takes one request from its search to its result."""

import time
from collections.abc import Callable

from rewardsteer.backends.base import Backend, Chatter
from rewardsteer.core.lease import CacheLease
from rewardsteer.core.result import Result, Stats, Update
from rewardsteer.errors import SteerError
from rewardsteer.request.request import Request
from rewardsteer.rewards.base import Context
from rewardsteer.search.chat_search import ChatSearch
from rewardsteer.search.draft import Draft
from rewardsteer.search.repair import repair
from rewardsteer.search.search import Search
from rewardsteer.search.stream_buffer import StreamBuffer


async def answer(backend: Backend, request: Request, listener: Callable[[Update], None] | None) -> Result:
    started, requirements = time.perf_counter(), request.requirements
    with CacheLease() as lease:
        context = Context(request.conversation, lease, backend, high_is_bad=False)
        stream_buffer = StreamBuffer(listener, request.sampling.stop, requirements, context)
        kind = ChatSearch if isinstance(backend, Chatter) else Search
        search = kind(backend, request.reward, requirements, context, request.sampling, request.seed, stream_buffer)
        prompt_tokens = len((await search.render()).prompt.tokens)
        draft = await _run_method(request, search, stream_buffer)
        if requirements and kind is Search:
            draft = await repair(search, draft, stream_buffer.floor)
        if request.reward or requirements:
            await search.score([draft])  # so that it stands for the pair, even if the method never scored it
        unmet = await requirements.unmet(draft.text, context)
        [(total, parts)] = await request.explain([draft.response], context)
    if not unmet:
        stream_buffer.show(draft.text)
    assert draft.finish_reason is not None
    usage = (lease.policy.computed, lease.policy.reused, lease.reward.computed, lease.reward.reused)
    return Result(
        text="" if unmet else draft.text,
        token_ids=[] if unmet else list(draft.tokens),
        reward=total,
        rewards=parts,
        finish_reason="unmet" if unmet else draft.finish_reason,
        satisfied=not unmet,
        unmet=unmet,
        attempt=draft.text if unmet else None,
        method=request.method.describe(),
        seed=request.seed,
        thoughts="" if unmet else draft.thoughts,
        pair=search.extremes.pair(request.conversation, backend.chat.has_template),
        notes=list(context.notes),
        stats=Stats(backend.name, prompt_tokens, *usage, time.perf_counter() - started),
        trace=search.trace,
    )


async def _run_method(request: Request, search: Search, stream_buffer: StreamBuffer) -> Draft:
    try:
        draft = await request.method.run(search)
    finally:
        stream_buffer.stop_checking()
    if not isinstance(draft, Draft) or not draft.finished:
        raise SteerError(f"{type(request.method).__name__}.run must return a finished draft.")
    stream_buffer.keep_promise(draft.text)
    return draft
