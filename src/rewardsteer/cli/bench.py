"""Time the methods beside the plain algorithms on stock transformers."""

import argparse
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from rewardsteer.batch.rows import cells_of, read_prompt
from rewardsteer.bench.catalogue import CASES, DEFAULT_CASES, MODEL, PROMPT, SHAPES
from rewardsteer.cli import flags
from rewardsteer.cli.console import say, show, show_json
from rewardsteer.config.models import hide_loading_bars
from rewardsteer.core.conversation import Conversation
from rewardsteer.data.readers import Source
from rewardsteer.errors import InputError, check_integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: {' '.join(DEFAULT_CASES)})"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model", default=MODEL, metavar="ID", help="policy, and body of the reward (default: %(default)s)"
    )
    source.add_argument("--shape", choices=SHAPES, help="random weights in this shape instead; needs no network")
    parser.add_argument("--reward", metavar="ID", help="a model that scores a prompt and an answer as a pair")
    parser.add_argument("--tokens", type=int, metavar="N", help="length of every answer (default: the case's)")
    parser.add_argument("--prompt", metavar="TEXT", help="default: the case's")
    parser.add_argument("--data", type=Path, metavar="FILE", help="prompts for batch (default: variations of one)")
    parser.add_argument("--rows", type=int, metavar="N", help="in a step (default: 5) or a batch (32; GPU: 64)")
    parser.add_argument("--repeats", type=int, default=1, metavar="N", help="report the median of this many runs")
    parser.add_argument("--no-plain", action="store_true", help="leave out the baselines")
    parser.add_argument("--json", action="store_true")
    flags.add_model_flags(parser, "device", "dtype", "quantize")


def run(arguments: argparse.Namespace) -> None:
    """Time the cases, and print a table."""
    if unknown := [name for name in arguments.cases if name not in CASES]:
        raise InputError(f"Unknown case {unknown[0]!r}: choose from {', '.join(CASES)}.")
    if arguments.reward and any(name.startswith("args") for name in arguments.cases):
        raise InputError("Plain ARGS needs a reward with the policy's own tokens: leave out --reward.")
    check_integer("--repeats", arguments.repeats, 1, 1000)
    check_integer("--tokens", 2 if arguments.tokens is None else arguments.tokens, 2, 100_000)
    Conversation.parse(PROMPT if arguments.prompt is None else arguments.prompt)
    check_integer("--rows", 1 if arguments.rows is None else arguments.rows, 1, 100_000)
    prompts = _prompts(arguments.data, arguments.rows or 64) if arguments.data else []
    hide_loading_bars()
    from rewardsteer.bench.report import table
    from rewardsteer.bench.subjects import Subjects
    from rewardsteer.bench.suite import Suite

    say(f"Loading {arguments.shape or arguments.model}")
    subjects = Subjects(
        arguments.model, arguments.shape, arguments.device, arguments.dtype, arguments.quantize, arguments.reward
    )
    suite = Suite(subjects, arguments.prompt, arguments.tokens, arguments.repeats, not arguments.no_plain)
    timings = []
    for name in arguments.cases or DEFAULT_CASES:
        say(f"Timing {name}")
        timings.append(suite.time(name, arguments.rows, prompts))
    if arguments.json:
        show_json({"setup": subjects.describe(), "timings": [asdict(timing) for timing in timings]})
    else:
        show(table(subjects.describe(), timings))


def _prompts(path: Path, count: int) -> list[str]:
    source = Source(path)
    prompts = (read_prompt(cells_of(record), source.prompt_columns) for record in islice(source.records(), count))
    return [Conversation.parse(prompt).instruction for prompt in prompts]
