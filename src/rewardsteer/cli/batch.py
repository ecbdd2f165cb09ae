"""Answer a file of prompts. Run the same command again to resume."""

import argparse
from pathlib import Path

from rewardsteer.batch.answer_file import BatchSummary, answer_file
from rewardsteer.cli import flags
from rewardsteer.cli.console import Status, say
from rewardsteer.cli.files import add_reading_flags, reading_options

OWN_OPTIONS = ("pairs", "min_margin", "pairs_per_prompt", "sft", "min_reward", "ray", "workers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "input", type=Path, metavar="IN", help="JSONL, JSON, CSV, TSV, Parquet, or a prompt on each line"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.jsonl")
    add_reading_flags(parser)
    parser.add_argument("--ray", nargs="?", const=True, metavar="ADDRESS", help="run on Ray (default: this machine)")
    parser.add_argument("--workers", type=int, metavar="N", help="with --ray (default: one for each GPU or machine)")
    data = parser.add_argument_group("training data")
    data.add_argument("--pairs", type=Path, metavar="FILE", help="also write prompt, chosen and rejected for TRL")
    data.add_argument("--min-margin", type=float, metavar="M", help="leave out pairs whose rewards differ by less")
    data.add_argument("--pairs-per-prompt", type=int, metavar="N", help="at most this many (default: 1)")
    data.add_argument("--sft", type=Path, metavar="FILE", help="also write the complete answers for fine-tuning")
    data.add_argument("--min-reward", type=float, metavar="R", help="leave answers that score less out of --sft")
    flags.add_run_flags(parser)


def run(arguments: argparse.Namespace) -> Status:
    """Run the job, and print how its rows ended."""
    options = {name: getattr(arguments, name) for name in OWN_OPTIONS} | reading_options(arguments)
    summary = answer_file(arguments.input, arguments.output, **options, **flags.given(arguments))
    _print(summary, arguments)
    return Status.BAD_ROWS if summary.failed else Status.UNMET if summary.withheld else Status.DONE


def _print(summary: BatchSummary, arguments: argparse.Namespace) -> None:
    counts = f"{summary.failed:,} failed, {summary.withheld:,} withheld, {summary.cut_off:,} cut off at --max-tokens"
    say(f"Rows: {summary.rows:,} in all, {counts}")
    if summary.pairs is not None:
        is_short = summary.pairs < summary.rows * (arguments.pairs_per_prompt or 1)
        why = " A pair needs two answers that end within --max-tokens and whose scores differ enough."
        say(f"Pairs: {summary.pairs:,} in {arguments.pairs}.{why if is_short else ''}")
    if summary.examples is not None:
        say(f"Examples for fine-tuning: {summary.examples:,} in {arguments.sft}.")
