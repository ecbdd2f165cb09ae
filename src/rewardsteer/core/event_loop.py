"""The private event loop behind the synchronous API. It has its own thread, so a caller's loop never matters."""

import asyncio
import atexit
import threading
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from rewardsteer.core.openmp import release_openmp_threads

T = TypeVar("T")

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()


def _private_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _starting:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            thread = threading.Thread(target=_loop.run_forever, name="rewardsteer-loop", daemon=True)
            thread.start()
            atexit.register(_stop, _loop, thread)
        return _loop


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    """Python aborts if it has to kill a thread that is inside torch, as this one is whenever it frees a tensor."""

    async def cancel_all() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        loop.stop()

    asyncio.run_coroutine_threadsafe(cancel_all(), loop)
    thread.join(timeout=5)


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    release_openmp_threads()
    return asyncio.run_coroutine_threadsafe(coroutine, _private_loop())


@contextmanager
def running(coroutine: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
    """Run `coroutine` in the background. Leaving the block, by Ctrl-C for one, cancels it."""
    future = start(coroutine)
    try:
        yield future
    finally:
        future.cancel()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    with running(coroutine) as future:
        return future.result()


async def together(*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def at_most(count: int, coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `together`, with `count` running at a time. Give it a generator, so that the rest do not exist yet."""
    waiting, results = enumerate(coroutines), {}

    async def work() -> None:
        for index, coroutine in waiting:
            results[index] = await coroutine

    await together(*(work() for _ in range(count)))
    return [results[index] for index in range(len(results))]
