"""Does a job's rows in this process, many at a time."""

import queue
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from rewardsteer.core import event_loop
from rewardsteer.data.readers import Record

Fields = dict[str, Any]


class Pending(NamedTuple):
    """A record of the input that has yet to be done, and its number, from 1."""

    row: int
    record: Record


class Done(NamedTuple):
    """A record with the fields that the job adds to it. `error` is always among them."""

    row: int
    record: Record
    fields: Fields


class RowWorker(Protocol):
    """Loaded models that can do any row of one job."""

    @property
    def concurrency(self) -> int:
        """How many rows keep the models busy."""

    async def work(self, row: int, record: Record) -> Fields:
        """The row's fields. What is wrong with this row alone goes in `error`, and anything raised stops the job."""


def work_here(worker: RowWorker, pending: Iterable[Pending]) -> Generator[Done, None, None]:
    """Rows as they finish. Only those in flight are in memory."""
    finished: queue.SimpleQueue[Future[Fields]] = queue.SimpleQueue()
    flying: dict[Future[Fields], Pending] = {}

    def land() -> Done:
        future = finished.get()
        return Done(*flying.pop(future), future.result())

    try:
        for each in pending:
            future = event_loop.start(worker.work(*each))
            flying[future] = each
            future.add_done_callback(finished.put)
            while len(flying) >= worker.concurrency or not finished.empty():
                yield land()
        while flying:
            yield land()
    finally:
        for future in flying:
            future.cancel()
