"""Shares rows out among workers in other processes, and finds the rows that kill them."""

import asyncio
import logging
import queue
from collections.abc import Callable, Generator, Iterator
from typing import Protocol

from rewardsteer.batch.work import Done, Fields, Pending
from rewardsteer.core import event_loop
from rewardsteer.data.readers import Record
from rewardsteer.errors import SteerError

log = logging.getLogger("rewardsteer")

GROUPS = 8  # A dead worker's rows are retried in this many groups, so 256 come down to one in three more deaths.
MAX_FRUITLESS_DEATHS = 5
KILLED = "The worker died while it had this row, and again with this row alone. It may need too much memory."


class WorkerDiedError(SteerError):
    """A worker's process is gone."""


class RemoteWorker(Protocol):
    """A worker in another process. Once that is gone, its calls raise `WorkerDiedError`."""

    async def start(self) -> int:
        """Load the models, and return how many rows they take at a time."""

    async def work(self, row: int, record: Record) -> Fields:
        """Do one row."""


class WorkerPool:
    """Keeps `size` workers running, each with at most `share` rows at a time, so that a small job reaches them all.

    The rows of a worker that dies are suspects. They are retried last, in ever smaller groups that each have a worker
    to themselves. A row that kills one alone has failed.
    """

    def __init__(self, spawn: Callable[[], RemoteWorker], size: int, share: int) -> None:
        self._spawn = spawn
        self._size = size
        self._share = share
        self._suspects: asyncio.Queue[list[Pending]] = asyncio.Queue()
        self._retried: set[int] = set()
        self._done: queue.SimpleQueue[Done | None] = queue.SimpleQueue()

    def work(self, pending: Iterator[Pending], count: int) -> Generator[Done, None, None]:
        """The `count` pending rows, as they finish."""
        with event_loop.running(event_loop.together(*(self._supervise(pending) for _ in range(self._size)))) as failure:
            failure.add_done_callback(lambda _: self._done.put(None))
            for _ in range(count):
                if done := self._done.get():
                    yield done
                else:
                    failure.result()

    async def _supervise(self, pending: Iterator[Pending]) -> None:
        """Keep one worker alive, unless it dies again and again with nothing to show for it."""
        fruitless = 0
        while True:
            flying: dict[int, Pending] = {}
            finished: set[int] = set()
            try:
                await self._feed(self._spawn(), pending, flying, finished)
            except WorkerDiedError as error:
                found = self._blame([*flying.values()])
                fruitless = 0 if finished or found else fruitless + 1
                if fruitless == MAX_FRUITLESS_DEATHS:
                    advice = "Check that the models fit in memory, and run the same command again: it will resume"
                    raise SteerError(f"Workers keep dying ({error}). {advice}.") from error
                log.warning("A worker died. Starting another.")

    async def _feed(
        self, worker: RemoteWorker, pending: Iterator[Pending], flying: dict[int, Pending], finished: set[int]
    ) -> None:
        async def do(each: Pending) -> None:
            self._done.put(Done(*each, await worker.work(*each)))
            finished.add(flying.pop(each.row).row)

        limit = min(self._share, await worker.start())
        await event_loop.at_most(limit, (do(flying.setdefault(each.row, each)) for each in pending))
        while True:
            group = await self._suspects.get()
            flying |= {each.row: each for each in group}
            await event_loop.at_most(limit, map(do, group))

    def _blame(self, lost: list[Pending]) -> bool:
        """Queue a dead worker's rows again. True if instead there was one, which is now known to kill."""
        if len(lost) == 1 and lost[0].row in self._retried:
            self._done.put(Done(*lost[0], {"error": KILLED}))
            return True
        self._retried.update(each.row for each in lost)
        for start in range(min(GROUPS, len(lost))):
            self._suspects.put_nowait(lost[start::GROUPS])
        return False
