"""Runs a file of prompts through a steerer, many rows at a time."""

import queue
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from rewardsteer import runtime
from rewardsteer.batch.output import Output, fingerprint
from rewardsteer.batch.readers import Record, Source, column_key
from rewardsteer.batch.rows import input_columns, known_as, output_row, request_for, seed_for
from rewardsteer.errors import InputError
from rewardsteer.result import Result
from rewardsteer.steer import KEYS, Defaults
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


class Job:
    def __init__(self, source: Source, output: Output, defaults: Defaults, soft: bool) -> None:
        self._source, self._output, self._soft = source, output, soft
        self._defaults = replace(defaults, sampling={**defaults.sampling, "seed": output.seed})

    def run(self, steerer: Steerer, on_row: Callable[[dict[str, Any]], None]) -> None:
        for row in self._answer(steerer):
            self._output.append(row)
            on_row(row)

    def _answer(self, steerer: Steerer) -> Iterator[dict[str, Any]]:
        """Rows as they finish. Only those in flight are in memory."""
        finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        flying: dict[Future[Result], tuple[int, Record]] = {}

        def land() -> dict[str, Any]:
            future = finished.get()
            return output_row(*flying.pop(future), future.result())

        try:
            for row, record in enumerate(self._source.records(), 1):
                if self._output.is_answered(row):
                    continue
                future = self._start(steerer, row, record)
                flying[future] = row, record
                future.add_done_callback(finished.put)
                while len(flying) >= steerer.concurrency or not finished.empty():
                    yield land()
            while flying:
                yield land()
        finally:
            for future in flying:
                future.cancel()

    def _start(self, steerer: Steerer, row: int, record: Record) -> Future[Result]:
        try:
            request = request_for(row, record, self._source.prompt_columns, self._defaults, self._soft)
        except InputError as error:
            refused: Future[Result] = Future()
            refused.set_result(Result.of_error(str(error), {}, seed_for(row, self._defaults)))
            return refused
        return runtime.start(steerer.answer_or_error(request))
