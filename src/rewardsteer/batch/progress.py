"""Writes a job's rows as they finish, and shows its progress."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing

from rewardsteer.batch.output import Output
from rewardsteer.batch.work import Done, Fields

ERRORS_SHOWN = 20


def write_rows(
    output: Output, rows: Generator[Done, None, None], blank: Fields, on_row: Callable[[], object] = lambda: None
) -> None:
    """Write the rows as they come, under a progress bar. `blank` has the fields of a row that brings only its error."""
    from tqdm import tqdm

    errors = 0
    pace = 0.2 if sys.stderr.isatty() else 10
    total = output.answered + output.unanswered
    with closing(rows), tqdm(total=total, initial=output.answered, unit="row", smoothing=0, mininterval=pace) as bar:
        for row, record, fields in rows:
            output.append(Done(row, record, blank | fields))
            on_row()
            errors += fields["error"] is not None
            if fields["error"] is not None and errors <= ERRORS_SHOWN:
                bar.write(f"Row {row} (line {record.line}): {fields['error']}", file=sys.stderr)
            bar.update()
