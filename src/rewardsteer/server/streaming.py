"""A response as server-sent events."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rewardsteer.core.result import Update
from rewardsteer.request.request import Request
from rewardsteer.server.errors import describe
from rewardsteer.server.replies import Json, ResponseBuilder
from rewardsteer.server.searches import Searches, while_connected

KEEP_ALIVE_SECONDS = 2.0
HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class EventStream(Response):
    """Runs the searches, and sends their chunks. Chunks that are ready at once go out in one write."""

    def __init__(
        self, searches: Searches, requests: Sequence[Request], reply: ResponseBuilder, with_usage: bool
    ) -> None:
        self.background = None
        self._searches = searches
        self._requests = requests
        self._reply = reply
        self._with_usage = with_usage
        self._unsent: list[Json] = []
        self._has_news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._searches.places(len(self._requests)):
            await while_connected(receive, self._stream(send))

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        self._add([chunk for index in range(len(self._requests)) for chunk in self._reply.opening(index)])
        search = asyncio.ensure_future(self._search())
        try:
            while not search.done():
                with suppress(TimeoutError):
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):  # Python 3.11's wait_for can lose a cancellation.
                        await self._has_news.wait()
                await send(
                    {"type": "http.response.body", "body": self._take() or b": searching\n\n", "more_body": True}
                )
        finally:
            search.cancel()
        await send({"type": "http.response.body", "body": self._take() + b"data: [DONE]\n\n"})

    async def _search(self) -> None:
        try:
            results = await self._searches.stream(self._requests, self._tell)
            self._add([self._reply.usage_chunk(results)] if self._with_usage else [])
        except Exception as error:  # The status has gone out already.
            self._add([describe(error)[1]])
        finally:
            self._has_news.set()

    def _tell(self, index: int, update: Update) -> None:
        self._add(self._reply.chunks(index, update))

    def _add(self, chunks: list[Json]) -> None:
        self._unsent += chunks
        if chunks:
            self._has_news.set()

    def _take(self) -> bytes:
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in self._unsent)
        self._unsent.clear()
        self._has_news.clear()
        return text.encode()
