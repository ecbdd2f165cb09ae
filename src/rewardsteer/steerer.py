"""The public entry point."""

import asyncio
import itertools
import logging
import os
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, Unpack

from rewardsteer.backends.base import Policy
from rewardsteer.backends.loading import Location
from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Prompt
from rewardsteer.core.result import Result, Score, Update
from rewardsteer.errors import InputError, check_integer, check_number, message_of
from rewardsteer.request.execution import answer
from rewardsteer.request.options import Options
from rewardsteer.request.request import Request
from rewardsteer.request.scoring import score_responses
from rewardsteer.rewards.base import Reward, RewardLike, WeightedSum, as_reward
from rewardsteer.rewards.calibration import calibrate

if TYPE_CHECKING:
    import torch

log = logging.getLogger("rewardsteer")

MAX_CONCURRENCY = 256
BatchItem = Prompt | Mapping[str, Any]


class Steerer:
    """A language model to steer: a hub id, a folder, a PEFT adapter or a loaded model. Threads may share it.

    With `base_url`, the model runs on that server.
    """

    backend: Policy
    name: str | None  # the hub id or folder, unless the model was given already loaded

    def __init__(
        self,
        model: object,
        *,
        tokenizer: Any = None,
        chat_template: str | None = None,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype | None" = None,
        trust_remote_code: bool = False,
        base_url: str | Endpoint | None = None,
        quantize: str | None = None,
    ) -> None:
        location = Location(model, tokenizer, device, dtype, trust_remote_code, base_url, quantize)
        self.backend = location.policy(chat_template).load()
        self.name = os.fspath(model) if isinstance(model, str | os.PathLike) else None

    @classmethod
    def on(cls, backend: Policy, name: str | None = None) -> Self:
        """A steerer on a backend that is already loaded."""
        steerer = cls.__new__(cls)
        steerer.backend = backend
        steerer.name = name
        return steerer

    @property
    def concurrency(self) -> int:
        """How many searches fill the model's steps. More would only hold memory."""
        return min(MAX_CONCURRENCY, round(3 / self.backend.row_cost))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Search for the best answer to `prompt`, which is a text or a list of chat messages."""
        return event_loop.run(self.answer(Request.parse(prompt, options)))

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """`generate`, without blocking the caller's event loop. Cancelling it ends the search."""
        return await self.answer(Request.parse(prompt, options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Update, None, None]:
        """Text as soon as it is final, trace events in between, and the result last. Closing it cancels the search."""
        return self.stream_request(Request.parse(prompt, options))

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Update, None]:
        """`stream`, for `async for`."""
        return self.astream_request(Request.parse(prompt, options))

    def batch(self, prompts: Iterable[BatchItem], **options: Unpack[Options]) -> list[Result]:
        """Answer all prompts together. An item may be {"prompt": ..., **its own options}.

        A request that fails gets a result with `error` set, and the others go on.
        """
        return event_loop.run(self._answer_all(_batch_requests(prompts, options)))

    async def abatch(self, prompts: Iterable[BatchItem], **options: Unpack[Options]) -> list[Result]:
        """`batch`, without blocking the caller's event loop. Cancelling it ends every search."""
        requests = await asyncio.to_thread(_batch_requests, prompts, options)
        return await event_loop.arun(self._answer_all(requests))

    def score(self, prompt: Prompt, responses: Sequence[str], **options: Unpack[Options]) -> list[Score]:
        """Score given responses against `reward` and `require`, as a search with these options would."""
        return event_loop.run(self.ascore(prompt, responses, **options))

    async def ascore(self, prompt: Prompt, responses: Sequence[str], **options: Unpack[Options]) -> list[Score]:
        """`score`, without blocking the caller's event loop."""
        return await self.score_request(Request.parse(prompt, options), responses)

    def calibrate(self, reward: RewardLike, prompts: Iterable[Prompt], n: int = 8, **options: Any) -> Reward:
        """`reward` with each term in standard deviations, as measured on `n` unguided answers to each prompt."""
        check_integer("n", n, 2, 1024)
        requests = _batch_requests(prompts, {"seed": 0, "max_tokens": 256, **options, "method": "sample"})
        if not requests:
            raise InputError("calibrate needs at least one prompt.")
        total = WeightedSum(as_reward(reward).terms)

        async def sample_parts(request: Request) -> list[list[float]]:
            samples = (replace(request, reward=total, seed=request.seed + index) for index in range(n))
            return [list(result.rewards.values()) for result in await event_loop.together(*map(self.answer, samples))]

        return calibrate(total, event_loop.run(event_loop.together(*map(sample_parts, requests))))

    async def answer(self, request: Request, listener: Callable[[Update], None] | None = None) -> Result:
        """Run one checked request, from any event loop. `listener` is called on the search's own thread."""
        return await event_loop.arun(answer(self.backend, request, listener))

    async def answer_or_error(self, request: Request, fatal: tuple[type[Exception], ...] = ()) -> Result:
        """`answer`, with any failure but the `fatal` ones reported in the result."""
        try:
            return await self.answer(request)
        except fatal:
            raise
        except Exception as error:
            return Result.of_error(message_of(error), request.method.describe(), request.seed)

    def stream_request(self, request: Request) -> Generator[Update, None, None]:
        """`stream`, for a checked request."""
        updates: queue.SimpleQueue[Update | None] = queue.SimpleQueue()
        with event_loop.running(self.answer(request, updates.put)) as result:
            result.add_done_callback(lambda _: updates.put(None))
            yield from iter(updates.get, None)
            yield Update(result=result.result())

    async def astream_request(self, request: Request) -> AsyncGenerator[Update, None]:
        """`astream`, for a checked request."""
        loop = asyncio.get_running_loop()
        updates: asyncio.Queue[Update | None] = asyncio.Queue()

        def relay(update: Update) -> None:
            loop.call_soon_threadsafe(updates.put_nowait, update)

        search = asyncio.ensure_future(self.answer(request, relay))
        search.add_done_callback(lambda _: loop.call_soon(updates.put_nowait, None))
        try:
            while (update := await updates.get()) is not None:
                yield update
            yield Update(result=search.result())
        finally:
            search.cancel()

    async def score_request(self, request: Request, responses: Sequence[str]) -> list[Score]:
        """`ascore`, for a checked request."""
        scoring = score_responses(
            request.conversation,
            responses,
            request.reward,
            request.requirements,
            self.backend,
            columns=request.columns,
        )
        return await event_loop.arun(scoring)

    async def _answer_all(self, requests: list[Request]) -> list[Result]:
        async def answer_one(number: int, request: Request) -> Result:
            result = await self.answer_or_error(request)
            if result.error:
                log.warning("Prompt %d failed: %s", number, result.error)
            return result

        return await event_loop.at_most(self.concurrency, map(answer_one, itertools.count(1), requests))


def _batch_requests(prompts: Iterable[BatchItem], options: Mapping[str, Any]) -> list[Request]:
    if isinstance(prompts, str | Mapping):
        raise InputError("A list of prompts is needed here: put this one in brackets.")
    return [_batch_request(number, item, options) for number, item in enumerate(prompts, 1)]


def _batch_request(number: int, item: BatchItem, options: Mapping[str, Any]) -> Request:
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
