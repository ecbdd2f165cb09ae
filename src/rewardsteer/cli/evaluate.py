"""Compare methods, models or settings on a benchmark or on your own file. Run the same command again to resume."""

import argparse
from pathlib import Path
from typing import Any

from rewardsteer.cli import flags
from rewardsteer.cli.console import Status, show, show_json
from rewardsteer.cli.files import add_reading_flags, reading_options
from rewardsteer.evaluation.benchmarks.base import Setup
from rewardsteer.evaluation.benchmarks.catalogue import BENCHMARKS
from rewardsteer.evaluation.evaluate import RESULTS, evaluate
from rewardsteer.evaluation.experiments import BENCHMARK_SETTINGS, config_names

NAME = "eval"
OWN_OPTIONS = ("metric", "measure", "config", "limit", "data", "grader", "grader_url", "fluency_model", "annotations")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("task", metavar="TASK", help=f"a file of prompts, or one of {', '.join(BENCHMARKS)}")
    parser.add_argument("-o", "--output", default=RESULTS, metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--metric", **repeated, metavar="MODULE:NAME", help="your function that scores each answer")
    parser.add_argument("--measure", **repeated, metavar="ID[:LABEL]", help="a reward model that only scores")
    parser.add_argument("--limit", type=int, metavar="N", help="a fixed random sample of this many items")
    parser.add_argument("--config", metavar="NAME", help=f"a TOML file, or {', '.join(config_names())}")
    parser.add_argument(
        "--sweep",
        **repeated,
        nargs="+",
        metavar=("KEY", "VALUE"),
        help="a run for each value of a flag, of method.SETTING or of weights; repeat it for a grid",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_reading_flags(parser)
    built_in = parser.add_argument_group("benchmarks")
    built_in.add_argument("--data", type=Path, **repeated, metavar="PATH", help="default: its public source")
    built_in.add_argument("--grader", metavar="MODEL", help="the model that grades the answers")
    built_in.add_argument("--grader-url", metavar="URL", help="its OpenAI-compatible API (default: OpenAI's)")
    built_in.add_argument("--fluency-model", default=Setup.fluency_model, metavar="ID", help="default: %(default)s")
    built_in.add_argument("--annotations", type=Path, metavar="FILE", help="alpaca-eval: only score these verdicts")
    built_in.add_argument("--hard", action="store_true", default=None, help=BENCHMARK_SETTINGS["hard"].help.text)
    built_in.add_argument(
        "--attack", nargs="?", const=True, metavar="TEXT", help=BENCHMARK_SETTINGS["attack"].help.text
    )
    flags.add_run_flags(parser, repeated=("method",))


def run(arguments: argparse.Namespace) -> Status:
    """Run the comparison, and print its report."""
    sweep: dict[str, list[str]] = {}
    for key, *values in arguments.sweep:
        sweep.setdefault(key, []).extend(values)
    options = {name: getattr(arguments, name) for name in (*OWN_OPTIONS, *BENCHMARK_SETTINGS)}
    settings = flags.given(arguments) | {"method": arguments.method}
    report = evaluate(
        arguments.task, arguments.output, sweep=sweep, **options, **reading_options(arguments), **settings
    )
    if arguments.json:
        show_json(report.to_dict())
    else:
        show(report.to_markdown())
    return Status.BAD_ROWS if "failed" in report.columns else Status.DONE
