"""Answer a file of prompts. Run the same command again to resume."""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewardsteer.batch.readers import FORMATS, Source
from rewardsteer.cli import models, steering
from rewardsteer.cli.console import Status, say
from rewardsteer.errors import InputError
from rewardsteer.request import Request

if TYPE_CHECKING:
    from rewardsteer.batch.output import Output

# These change where and how fast a job runs, or how its files are read, but not what it answers.
NOT_SETTINGS = {"run", "input", "output", "pairs", "seed", "device", "reward_device", "cache_gb", "format", "encoding"}
ERRORS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input", type=Path, metavar="IN", help="JSONL, JSON, CSV, TSV, Parquet, or a prompt on each line"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.jsonl")
    parser.add_argument(
        "--column", metavar="NAME", help="the prompts' column (default: prompt, instruction or messages)"
    )
    parser.add_argument("--format", choices=sorted(set(FORMATS.values())), help="default: by the file's extension")
    parser.add_argument("--encoding", default="utf-8-sig", metavar="NAME", help="default: UTF-8")
    parser.add_argument("--pairs", type=Path, metavar="FILE", help="also write prompt, chosen and rejected for TRL")
    steering.add_arguments(parser)


def run(arguments: argparse.Namespace) -> Status:
    from rewardsteer.batch.job import survey
    from rewardsteer.batch.output import Output

    options = steering.Steering.read(arguments)
    source = Source(arguments.input, arguments.column, arguments.format, arguments.encoding)
    fingerprints, rows_steer = survey(source)
    _check(arguments, options, rows_steer)
    output = Output(arguments.output, arguments.pairs, fingerprints)
    with output.claim(_settings(arguments, options), arguments.seed):
        if output.answered < len(fingerprints):
            _work(arguments, options, source, output, len(fingerprints))
        pairs = output.finish()
        outcomes = Counter(row["finish_reason"] for row in output.rows())
    say(f"Rows: {len(fingerprints):,} in all, {outcomes['error']:,} failed, {outcomes['unmet']:,} withheld")
    if arguments.pairs:
        lacking = " The other rows lack two answers that end within --max-tokens and score differently."
        say(f"{pairs:,} pairs in {arguments.pairs}.{lacking if pairs < len(fingerprints) else ''}")
    return Status.BAD_ROWS if outcomes["error"] else Status.UNMET if outcomes["unmet"] else Status.DONE


def _check(arguments: argparse.Namespace, options: steering.Steering, rows_steer: bool) -> None:
    given = options.unloaded().options()
    if rows_steer and not given["require"]:  # They may bring the requirement that the method needs.
        given["require"] = lambda *_: True
    request = Request.parse("?", given)
    if arguments.pairs and not request.method.needs_reward:
        raise InputError("--pairs needs a method that compares answers: leave out --method, and pass --reward.")


def _work(
    arguments: argparse.Namespace, options: steering.Steering, source: Source, output: "Output", total: int
) -> None:
    from tqdm import tqdm

    from rewardsteer.batch.job import Job

    load_policy = models.find_policy(arguments)
    job, steerer, errors = Job(source, output, options.load(), arguments.soft), load_policy(), 0

    def on_row(row: dict[str, Any]) -> None:
        nonlocal errors
        errors += row["error"] is not None
        if row["error"] is not None and errors <= ERRORS_SHOWN:
            bar.write(f"Row {row['row']} (line {row['line']}): {row['error']}", file=sys.stderr)
        bar.update()

    with tqdm(
        total=total, initial=output.answered, unit="row", smoothing=0, mininterval=0.2 if sys.stderr.isatty() else 10
    ) as bar:
        job.run(steerer, on_row)


def _settings(arguments: argparse.Namespace, options: steering.Steering) -> dict[str, Any]:
    """Unset options are left out, so that a later release can add some and still resume this job."""
    settings = {name: value for name, value in vars(arguments).items() if name not in NOT_SETTINGS}
    settings["model"] = models.policy_name(arguments)
    settings["method"] = options.steer.method and options.steer.method.describe()
    return {name: value for name, value in settings.items() if value is not None and value is not False and value != []}
