"""The public entry point."""

import asyncio
import logging
import queue
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from rewardsteer import runtime
from rewardsteer.backends.base import Backend
from rewardsteer.conversation import Prompt
from rewardsteer.draft import Draft
from rewardsteer.errors import InputError, SteerError, check_number, summary
from rewardsteer.request import Options, Request
from rewardsteer.result import Result, Stats, Update
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.objective import Objective
from rewardsteer.search import Search
from rewardsteer.work import Ticket

if TYPE_CHECKING:
    import torch

log = logging.getLogger("rewardsteer")

CONCURRENT_SEARCHES = 256


class Steerer:
    """A language model to steer: a hub id, a folder, a PEFT adapter or a loaded model. Threads may share it."""

    backend: Backend

    def __init__(
        self,
        model: object,
        *,
        tokenizer: Any = None,
        chat_template: str | None = None,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype | None" = None,
        trust_remote_code: bool = False,
    ) -> None:
        from rewardsteer.backends.checkpoint import PolicyCheckpoint
        from rewardsteer.backends.local import LocalPolicy

        checkpoint = PolicyCheckpoint(model, tokenizer, device, dtype, trust_remote_code)
        self.backend = LocalPolicy(checkpoint, checkpoint.chat(chat_template))

    @classmethod
    def on(cls, backend: Backend) -> Self:
        steerer = cls.__new__(cls)
        steerer.backend = backend
        return steerer

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        return runtime.run(self.answer(Request.parse(prompt, options)))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Update, None, None]:
        """Text as soon as it is final, trace events in between, and the result last. Closing it cancels the search."""
        return self.stream_request(Request.parse(prompt, options))

    def batch(self, prompts: Iterable[Prompt | Mapping[str, Any]], **options: Unpack[Options]) -> list[Result]:
        """Answer all prompts together. An item may be {"prompt": ..., **its own options}.

        A request that fails gets a result with `error` set, and the others go on.
        """
        if isinstance(prompts, str | Mapping):
            raise InputError("batch takes a list of prompts: put this one in brackets, or call generate.")
        requests = [_batch_request(number, item, options) for number, item in enumerate(prompts, 1)]
        return runtime.run(self._answer_all(requests))

    def stream_request(self, request: Request) -> Generator[Update, None, None]:
        updates: queue.SimpleQueue[Update | None] = queue.SimpleQueue()
        with runtime.running(self.answer(request, updates.put)) as result:
            result.add_done_callback(lambda _: updates.put(None))
            yield from iter(updates.get, None)
            yield Update(result=result.result())

    async def answer(self, request: Request, listener: Callable[[Update], None] | None = None) -> Result:
        """Run one request on the private loop. Cancelling this task releases all of its work."""
        started = time.perf_counter()
        with Ticket() as ticket:
            context = Context(request.conversation, ticket)
            objective = Objective(request.reward, context) if request.reward else None
            search = Search(self.backend, objective, context, request.sampling, request.seed, listener)
            prompt_tokens = len((await search.render()).opening.tokens)
            answer = await request.method.run(search)
            if not isinstance(answer, Draft) or answer.finish_reason is None:
                raise SteerError(f"{type(request.method).__name__}.run must return a finished draft.")
            reward = (await search.score([answer]))[0] if objective else None
            search.send(answer.text)
        usage = (ticket.policy.computed, ticket.policy.reused, ticket.reward.computed, ticket.reward.reused)
        return Result(
            text=answer.text,
            token_ids=list(answer.tokens),
            reward=reward,
            rewards=objective.parts(Response(answer.text)) if objective else {},
            finish_reason=answer.finish_reason,
            method=request.method.describe(),
            seed=request.seed,
            thoughts=answer.thoughts,
            notes=list(context.notes),
            stats=Stats(self.backend.name, prompt_tokens, *usage, time.perf_counter() - started),
            trace=search.trace,
        )

    async def answer_or_error(self, request: Request) -> Result:
        try:
            return await self.answer(request)
        except Exception as error:
            message = str(error) if isinstance(error, SteerError) else summary(error)
            return Result(finish_reason="error", error=message, method=request.method.describe(), seed=request.seed)

    async def _answer_all(self, requests: list[Request]) -> list[Result]:
        places = asyncio.Semaphore(CONCURRENT_SEARCHES)

        async def answer_one(number: int, request: Request) -> Result:
            async with places:
                result = await self.answer_or_error(request)
            if result.error:
                log.warning("Prompt %d failed: %s", number, result.error)
            return result

        return await runtime.together(*(answer_one(number, request) for number, request in enumerate(requests, 1)))


def _batch_request(number: int, item: Prompt | Mapping[str, Any], options: Mapping[str, Any]) -> Request:
    own: dict[str, Any] = dict(item) if isinstance(item, Mapping) else {"prompt": item}
    try:
        return Request.parse(own.pop("prompt", None), {**options, **own})
    except InputError as error:
        raise InputError(f"Prompt {number}: {error}") from None


def limit_cache(gigabytes: float | None, device: "str | torch.device | None" = None) -> None:
    """Set the memory that all models on a device may use for keys and values. None restores the default."""
    if gigabytes is not None:
        check_number("The cache limit", gigabytes, 0)
    from rewardsteer.engine.device import Engine

    Engine.on(device).set_budget(None if gigabytes is None else int(gigabytes * 1e9))
