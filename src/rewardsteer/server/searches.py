"""Runs searches, within the queue's limit and for as long as their client is there."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from rewardsteer.core.event_loop import together
from rewardsteer.core.result import Result, Update
from rewardsteer.request.request import Request
from rewardsteer.server.metrics import Metrics
from rewardsteer.steerer import Steerer

T = TypeVar("T")


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """The result of `work`, which is cancelled if the client leaves first."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task = asyncio.ensure_future(work)
    watch = asyncio.ensure_future(departure())
    try:
        await asyncio.wait((task, watch), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        watch.cancel()


class Searches:
    """The searches in flight, of which there may be `limit`."""

    def __init__(self, steerer: Steerer, limit: int, metrics: Metrics) -> None:
        self._steerer = steerer
        self._free = limit
        self._metrics = metrics

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold `count` places in the queue, or refuse."""
        if count > self._free:
            raise HTTPException(429, "The server's queue is full: try again shortly.", {"Retry-After": "1"})
        self._free -= count
        self._metrics.in_flight.inc(count)
        try:
            yield
        finally:
            self._free += count
            self._metrics.in_flight.dec(count)

    async def answer(self, requests: Sequence[Request]) -> list[Result]:
        """Answer the requests together."""

        async def answer_one(request: Request) -> Result:
            result = await self._steerer.answer(request)
            self._metrics.count(result)
            return result

        return await together(*map(answer_one, requests))

    async def stream(self, requests: Sequence[Request], tell: Callable[[int, Update], None]) -> list[Result]:
        """Answer the requests together, and `tell` each update with the index of its request."""

        async def stream_one(index: int, request: Request) -> Result:
            async with aclosing(self._steerer.astream_request(request)) as updates:
                async for update in updates:
                    tell(index, update)
            assert update.result is not None
            self._metrics.count(update.result)
            return update.result

        return await together(*(stream_one(index, request) for index, request in enumerate(requests)))
