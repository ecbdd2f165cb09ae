"""What `batch` and `eval` share: which settings define a job, and its progress on the screen."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from rewardsteer.batch.output import Output
from rewardsteer.cli import models, servers
from rewardsteer.cli.steering import RunConfig
from rewardsteer.request.request import Request

# These change where and how fast a job runs, or how its files are read, but not what it answers.
NOT_SETTINGS = {"run", "input", "output", "pairs", "seed", "device", "reward_device", "cache_gb", "format", "encoding"}
NOT_SETTINGS |= {"ray", "workers", *servers.OPTIONS}
ERRORS_SHOWN = 20


def is_set(name: str, value: object) -> bool:
    return value is not None and value != [] and (value is not False or name == "thinking")


def settings_of(options: RunConfig) -> dict[str, Any]:
    """Unset options are left out, so that a later release can add some and still resume this job."""
    arguments = options.arguments
    settings = {name: value for name, value in vars(arguments).items() if name not in NOT_SETTINGS}
    settings["model"] = models.policy_name(arguments)
    settings["method"] = options.steer.method and options.steer.method.describe()
    return {name: value for name, value in settings.items() if is_set(name, value)}


def trial_request(options: RunConfig, rows_steer: bool) -> Request:
    """Checks the flags before any model loads."""
    given = options.unloaded().options()
    if rows_steer and not given["require"]:  # They may bring the requirement that the method needs.
        given["require"] = lambda *_: True
    return Request.parse("?", given)


def fill(
    output: Output, rows: Generator[dict[str, Any], None, None], on_row: Callable[[], object] = lambda: None
) -> None:
    """Write the rows as they come, under a progress bar."""
    from tqdm import tqdm

    errors, done, pace = 0, output.answered, 0.2 if sys.stderr.isatty() else 10
    with (
        closing(rows),
        tqdm(total=done + output.unanswered, initial=done, unit="row", smoothing=0, mininterval=pace) as bar,
    ):
        for row in rows:
            output.append(row)
            on_row()
            errors += row["error"] is not None
            if row["error"] is not None and errors <= ERRORS_SHOWN:
                bar.write(f"Row {row['row']} (line {row['line']}): {row['error']}", file=sys.stderr)
            bar.update()
