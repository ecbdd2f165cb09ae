"""Runs a file of prompts through a steerer, many rows at a time."""

import asyncio
import queue
from array import array
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from rewardsteer.batch.output import fingerprint
from rewardsteer.batch.rows import input_columns, known_as, output_row, request_for, seed_for
from rewardsteer.config.steer_spec import KEYS, Defaults
from rewardsteer.core import event_loop
from rewardsteer.core.result import Result
from rewardsteer.data.readers import Record, Source, column_key
from rewardsteer.errors import InputError, UnavailableError
from rewardsteer.steerer import Steerer


class Survey(NamedTuple):
    fingerprints: "array[int]"  # one for each row
    rows_steer: bool  # whether a column says how


def survey(source: Source) -> Survey:
    """Read the whole input once, before any model loads."""
    fingerprints, names = array("q"), dict[str, None]()
    for record in source.records():
        fingerprints.append(fingerprint(input_columns(record)))
        if len(names) < 1000:
            names |= dict.fromkeys(record.columns)
    if not fingerprints:
        raise InputError(f"{source.path} has no rows: give it a prompt on each.")
    if not any(column_key(name) in source.prompt_columns for name in names):
        raise source.no_prompt_column(list(names)[:20])
    return Survey(fingerprints, any(known_as(name) in KEYS for name in names))


class Answerer(NamedTuple):
    """Answers any row of one job. `defaults` hold the job's seed."""

    steerer: Steerer
    defaults: Defaults
    prompt_columns: Sequence[str]
    soft: bool

    async def answer(self, row: int, record: Record) -> Result:
        """A server that is down stops the job, or every row after it would fail too."""
        try:
            request = await asyncio.to_thread(request_for, row, record, self.prompt_columns, self.defaults, self.soft)
        except InputError as error:
            return Result.of_error(str(error), {}, seed_for(row, self.defaults))
        return await self.steerer.answer_or_error(request, fatal=(UnavailableError,))

    def answer_here(self, pending: Iterable[tuple[int, Record]]) -> Generator[dict[str, Any], None, None]:
        """Rows as they finish. Only those in flight are in memory."""
        finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        flying: dict[Future[Result], tuple[int, Record]] = {}

        def land() -> dict[str, Any]:
            future = finished.get()
            return output_row(*flying.pop(future), future.result())

        try:
            for row, record in pending:
                future = event_loop.start(self.answer(row, record))
                flying[future] = row, record
                future.add_done_callback(finished.put)
                while len(flying) >= self.steerer.concurrency or not finished.empty():
                    yield land()
            while flying:
                yield land()
        finally:
            for future in flying:
                future.cancel()
