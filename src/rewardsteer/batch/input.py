"""A job's input file, as it was when the job started."""

import hashlib
import json
import logging
import math
import re
from array import array
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

from rewardsteer.batch.work import Pending
from rewardsteer.data.readers import Source, column_key
from rewardsteer.errors import InputError, SteerError

log = logging.getLogger("rewardsteer")

MAX_NAMES = 1000


class Input:
    """Reads the whole file once, before any model loads, and keeps a fingerprint of each row and the columns' names."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.fingerprints = array("q")
        self._stamp = self._current_stamp()
        names: dict[str, None] = {}
        for record in source.records():
            self.fingerprints.append(fingerprint(record.columns))
            if len(names) < MAX_NAMES:
                names |= dict.fromkeys(record.columns)
        self.columns = [column_key(name) for name in names]
        if not self.fingerprints:
            raise InputError(f"{source.path} has no rows: give it a prompt on each.")
        if not set(self.columns) & set(source.prompt_columns):
            raise source.no_prompt_column(list(names)[:20])

    def __len__(self) -> int:
        return len(self.fingerprints)

    def warn_if_changed(self) -> None:
        """Say so if the file has been saved since it was first read."""
        if self._current_stamp() != self._stamp:
            outcome = f"The output has the {len(self):,} rows that it had at the start: run again to do any new ones"
            log.warning("%s changed during the run. %s.", self.source.path, outcome)

    def pending(self, is_done: Callable[[int], bool]) -> Iterator[Pending]:
        """The rows that are not done. Appended rows are left for the next run, and any other change is an error."""
        for row, (expected, record) in enumerate(zip_longest(self.fingerprints, self.source.records()), 1):
            if expected is None:
                return
            if record is None or not (is_done(row) or fingerprint(record.columns) == expected):
                advice = "The finished rows are kept: run the same command again to resume"
                raise SteerError(f"{self.source.path} changed during the run, at row {row:,}. {advice}.")
            if not is_done(row):
                yield Pending(row, record)

    def _current_stamp(self) -> tuple[int, int] | None:
        status = self.source.path.stat() if self.source.path.is_file() else None
        return status and (status.st_size, status.st_mtime_ns)


def fingerprint(columns: Mapping[str, Any]) -> int:
    """A hash of a row's columns that is the same in the input and the output, where a name may gain input_."""
    cells = [
        json.dumps([re.sub("^(input_)+", "", name), plain(value)], sort_keys=True) for name, value in columns.items()
    ]
    return int.from_bytes(hashlib.blake2b("".join(sorted(cells)).encode(), digest_size=7).digest())


def plain(value: object) -> Any:
    """A cell's value in the types that JSON has."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)
