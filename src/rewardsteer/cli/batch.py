"""Answer a file of prompts. Run the same command again to resume."""

import argparse
import sys
from collections import Counter
from collections.abc import Generator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from rewardsteer.batch.job import Answerer, survey
from rewardsteer.batch.output import Output
from rewardsteer.cli import jobs, models, steering
from rewardsteer.cli.console import Status, say
from rewardsteer.data.readers import FORMATS, Source
from rewardsteer.errors import InputError, check_integer, import_extra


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
    parser.add_argument("--ray", nargs="?", const="", metavar="ADDRESS", help="run on Ray (default: this machine)")
    parser.add_argument("--workers", type=int, metavar="N", help="with --ray (default: one for each GPU or machine)")
    steering.add_arguments(parser)


def run(arguments: argparse.Namespace) -> Status:
    options = steering.RunConfig.read(arguments)
    source = Source(arguments.input, arguments.column, arguments.format, arguments.encoding)
    fingerprints, rows_steer = survey(source)
    _check(arguments, options, rows_steer)
    output = Output(arguments.output, arguments.pairs, fingerprints)
    with output.claim(jobs.settings_of(options), arguments.seed):
        if output.unanswered:
            with redirect_stdout(sys.stderr):  # Ray prints its warnings there.
                jobs.fill(output, _answer(arguments, source, output))
        pairs = output.finish()
        outcomes = Counter(row["finish_reason"] for row in output.rows())
    say(f"Rows: {len(fingerprints):,} in all, {outcomes['error']:,} failed, {outcomes['unmet']:,} withheld")
    if arguments.pairs:
        lacking = " The other rows lack two answers that end within --max-tokens and score differently."
        say(f"{pairs:,} pairs in {arguments.pairs}.{lacking if pairs < len(fingerprints) else ''}")
    return Status.BAD_ROWS if outcomes["error"] else Status.UNMET if outcomes["unmet"] else Status.DONE


def _check(arguments: argparse.Namespace, options: steering.RunConfig, rows_steer: bool) -> None:
    request = jobs.trial_request(options, rows_steer)
    if arguments.pairs and not request.method.needs_reward:
        raise InputError("--pairs needs a method that compares answers: leave out --method, and pass --reward.")
    if arguments.workers is not None:
        check_integer("--workers", arguments.workers, 1, 100_000)
        if arguments.ray is None:
            raise InputError("--workers needs --ray: one process already keeps its device busy.")
    if arguments.ray is not None:
        import_extra("ray.data", "ray", "--ray")


def _answer(arguments: argparse.Namespace, source: Source, output: Output) -> Generator[dict[str, Any], None, None]:
    load = partial(_load, arguments, source, output.seed)
    if arguments.ray is None:
        return load().answer_here(output.pending(source))
    from rewardsteer.batch.cluster import answer_on_ray

    on_cpu = arguments.device == "cpu"
    return answer_on_ray(source, output, load, arguments.ray or None, arguments.workers, on_cpu)


def _load(arguments: argparse.Namespace, source: Source, seed: int) -> Answerer:
    load_policy, defaults = models.find_policy(arguments), steering.RunConfig.read(arguments).load()
    return Answerer(load_policy(), defaults.with_seed(seed), source.prompt_columns, arguments.soft)
