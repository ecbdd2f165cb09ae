"""Runs searches for as long as their client is there."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rewardsteer.core import event_loop
from rewardsteer.core.result import Result, Update
from rewardsteer.request.request import Request
from rewardsteer.server.failures import describe
from rewardsteer.server.metrics import Metrics
from rewardsteer.server.replies import Json, ResponseBuilder
from rewardsteer.steerer import Steerer

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 2.0


async def elsewhere(coroutine: Coroutine[Any, Any, T]) -> T:
    """On the private loop, so that a busy search never delays the sockets."""
    with event_loop.running(coroutine) as future:
        return await asyncio.wrap_future(future)


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(departure())
    try:
        await asyncio.wait((task, watch), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        watch.cancel()


class Searches:
    def __init__(self, steerer: Steerer, limit: int, metrics: Metrics) -> None:
        self._steerer, self._free, self._metrics = steerer, limit, metrics

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        if count > self._free:
            raise HTTPException(429, "The server's queue is full: try again shortly.", {"Retry-After": "1"})
        self._free -= count
        self._metrics.in_flight.inc(count)
        try:
            yield
        finally:
            self._free += count
            self._metrics.in_flight.dec(count)

    async def answer(
        self, requests: Sequence[Request], tell: Callable[[int, Update], None] | None = None
    ) -> list[Result]:
        async def one(index: int, request: Request) -> Result:
            result = await self._steerer.answer(request, tell and partial(tell, index))
            self._metrics.count(result)
            if tell:
                tell(index, Update(result=result))
            return result

        async def every() -> list[Result]:
            return await event_loop.together(*(one(index, request) for index, request in enumerate(requests)))

        return await elsewhere(every())

    async def chunks(
        self, requests: Sequence[Request], reply: ResponseBuilder, with_usage: bool
    ) -> AsyncGenerator[list[Json], None]:
        """The chunks that are ready. An empty list says that the search is alive, and has nothing to show yet."""
        loop, ready = asyncio.get_running_loop(), asyncio.Queue[list[Json] | None]()

        def tell(index: int, update: Update) -> None:
            if chunks := reply.closing(index, update.result) if update.result else reply.piece(index, update.text):
                loop.call_soon_threadsafe(ready.put_nowait, chunks)

        task = asyncio.ensure_future(self.answer(requests, tell))
        task.add_done_callback(lambda _: ready.put_nowait(None))
        try:
            chunks: list[Json] | None = [chunk for index in range(len(requests)) for chunk in reply.opening(index)]
            while chunks is not None:
                yield chunks
                try:
                    chunks = await asyncio.wait_for(ready.get(), KEEP_ALIVE_SECONDS)
                except TimeoutError:
                    chunks = []
            results = task.result()
            if with_usage:
                yield [reply.usage_chunk(results)]
        except Exception as error:  # The status has gone out already.
            yield [describe(error)[1]]
        finally:
            task.cancel()


class EventStream(Response):
    def __init__(
        self, searches: Searches, requests: Sequence[Request], reply: ResponseBuilder, with_usage: bool
    ) -> None:
        self._searches, self._count, self._chunks = (
            searches,
            len(requests),
            searches.chunks(requests, reply, with_usage),
        )
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._searches.places(self._count):
            await while_connected(receive, self._stream(send))

    async def _stream(self, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with aclosing(self._chunks):
            async for chunks in self._chunks:
                text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) or ": searching\n\n"
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
