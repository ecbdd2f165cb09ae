"""The private event loops that searches run on. Each has its own thread, so no search delays its caller's loop.

A reward may itself call rewardsteer and wait. Such a call gets the next loop down, with threads of its own, so it never
queues behind the search that waits for it.
"""

import asyncio
import atexit
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from rewardsteer.core.openmp import release_openmp_threads
from rewardsteer.errors import SteerError

T = TypeVar("T")
USER_THREADS = 64
MAX_DEPTH = 16


class PrivateLoop:
    """An event loop on a thread of its own, and the threads for the users' functions that it calls."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.user_threads = ThreadPoolExecutor(USER_THREADS, "rewardsteer-reward")
        self._thread = threading.Thread(target=self.loop.run_forever, name="rewardsteer-loop", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Cancel every task. Python aborts if it has to kill a thread that is inside torch, freeing a tensor."""

        async def cancel_all() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self.loop.stop()

        asyncio.run_coroutine_threadsafe(cancel_all(), self.loop)
        self._thread.join(timeout=5)


_loops: dict[int, PrivateLoop] = {}  # by depth
_starting = threading.Lock()
_depth = contextvars.ContextVar("depth", default=0)  # how many of our calls this code runs inside
_callers_loop = contextvars.ContextVar[asyncio.AbstractEventLoop | None]("callers_loop", default=None)


def _private_loop(depth: int) -> PrivateLoop:
    with _starting:
        if depth not in _loops:
            _loops[depth] = PrivateLoop()
        return _loops[depth]


@atexit.register
def _stop_all() -> None:
    for each in list(_loops.values()):
        each.stop()


def _forget_all() -> None:
    """A forked child has none of its parent's threads."""
    global _starting
    _starting = threading.Lock()
    _loops.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)


def start(coroutine: Coroutine[Any, Any, T], caller: asyncio.AbstractEventLoop | None = None) -> Future[T]:
    """Run `coroutine` in the background, on behalf of the `caller` loop if one awaits it."""
    depth = _depth.get()
    if depth >= MAX_DEPTH:
        coroutine.close()
        raise SteerError(f"Rewards call each other more than {MAX_DEPTH} deep: check that none calls itself.")
    release_openmp_threads()
    context = contextvars.copy_context()
    context.run(_depth.set, depth + 1)
    context.run(_callers_loop.set, caller)
    return context.run(asyncio.run_coroutine_threadsafe, coroutine, _private_loop(depth).loop)


@contextmanager
def running(coroutine: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
    """Run `coroutine` in the background. Leaving the block, by Ctrl-C for one, cancels it."""
    future = start(coroutine)
    try:
        yield future
    finally:
        future.cancel()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a private loop, and block until it ends."""
    with running(coroutine) as future:
        return future.result()


async def arun(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a private loop, and await it from any loop. Cancelling this cancels it."""
    caller = asyncio.get_running_loop()
    if any(caller is each.loop for each in list(_loops.values())):
        return await coroutine
    return await asyncio.wrap_future(start(coroutine, caller))


async def in_user_thread(function: Callable[[], T]) -> T:
    """Call a user's function on a thread, where a slow one holds up nothing but its own search."""
    threads = _private_loop(max(0, _depth.get() - 1)).user_threads
    return await asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, function)


async def on_callers_loop(awaitable: Awaitable[T]) -> T:
    """Await a user's coroutine on the loop that awaits this search, if any, since its clients and locks live there."""

    async def wait() -> T:
        return await awaitable

    caller = _callers_loop.get()
    return await (asyncio.wrap_future(asyncio.run_coroutine_threadsafe(wait(), caller)) if caller else awaitable)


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
    waiting = enumerate(coroutines)
    results = {}

    async def work() -> None:
        for index, coroutine in waiting:
            results[index] = await coroutine

    await together(*(work() for _ in range(count)))
    return [results[index] for index in range(len(results))]
