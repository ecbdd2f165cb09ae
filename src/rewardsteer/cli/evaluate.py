"""Compare methods, models or settings on a benchmark. Run the same command again to resume."""

import argparse
import json
from pathlib import Path

from rewardsteer.cli import experiments, models, servers
from rewardsteer.cli.answers import Runner, seconds_spent
from rewardsteer.cli.console import Status, say, show, show_json
from rewardsteer.cli.experiments import Run
from rewardsteer.cli.measures import Measures
from rewardsteer.errors import InputError, SteerError, check_integer, import_extra
from rewardsteer.evaluation import general
from rewardsteer.evaluation.benchmarks import alpaca
from rewardsteer.evaluation.benchmarks.base import Benchmark, Setup
from rewardsteer.evaluation.benchmarks.catalogue import BENCHMARKS
from rewardsteer.evaluation.grader import Grader
from rewardsteer.evaluation.metrics import Metric
from rewardsteer.evaluation.report import SECONDS, Entry, Report

NAME = "eval"
MARK, VERDICTS = ".rewardsteer-eval", "verdicts.sqlite"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=BENCHMARKS, metavar="BENCHMARK", help=", ".join(BENCHMARKS))
    parser.add_argument("-o", "--output", type=Path, default=Path("results"), metavar="FOLDER", help="default: results")
    parser.add_argument(
        "--data", type=Path, action="append", default=[], metavar="PATH", help="default: its public source"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="a fixed random sample of this many items")
    parser.add_argument("--config", metavar="NAME", help=f"a TOML file, or {', '.join(experiments.config_names())}")
    parser.add_argument(
        "--sweep",
        action="append",
        nargs="+",
        default=[],
        metavar=("KEY", "VALUE"),
        help="a run for each value of a flag, of method.SETTING or of weights; repeat it for a grid",
    )
    parser.add_argument("--grader", metavar="MODEL", help="the model that grades the answers")
    parser.add_argument("--grader-url", metavar="URL", help="its OpenAI-compatible API (default: OpenAI's)")
    parser.add_argument(
        "--measure", action="append", default=[], metavar="ID[:LABEL]", help="a reward that only scores"
    )
    parser.add_argument("--fluency-model", default=Setup.fluency_model, metavar="ID", help="default: %(default)s")
    parser.add_argument("--annotations", type=Path, metavar="FILE", help="alpaca-eval: only score these verdicts")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    experiments.add_run_arguments(parser, method_action="append")


def run(arguments: argparse.Namespace) -> Status:
    report = _annotated(arguments) if arguments.annotations else _compared(arguments)
    if arguments.json:
        show_json(report.to_dict())
    else:
        show(report.to_markdown())
    return Status.BAD_ROWS if "failed" in report.columns else Status.DONE


def _annotated(arguments: argparse.Namespace) -> Report:
    if arguments.benchmark != alpaca.AlpacaEval.name:
        raise InputError("--annotations is for alpaca-eval.")
    models, notes = alpaca.read_annotations(arguments.annotations), dict[str, None]()
    entries = []
    for name, rows in models.items():
        length = Metric([len(str(row["output_2"] or "")) for row in rows], digits=0, compared=False)
        entries.append(Entry(name, alpaca.win_rates(rows, notes) | {"characters": length}, {}))
    return Report(arguments.benchmark, max(map(len, models.values())), None, entries, list(notes))


def _compared(arguments: argparse.Namespace) -> Report:
    check_integer("--limit", 1 if arguments.limit is None else arguments.limit, 1, 10**9)
    runs, root = experiments.read_runs(arguments), arguments.output
    measures = Measures(arguments, runs)
    setup = Setup(arguments.data, arguments.limit, _grader(arguments, runs), arguments.fluency_model, arguments.device)
    import_extra("matplotlib", "eval", "The report's plot")
    benchmark = BENCHMARKS[arguments.benchmark](setup)
    runner = Runner(benchmark, root)
    try:
        _claim(root)
        models.hide_loading_bars()
        runner.check(runs)
        measures.check()
        benchmark.check()
        answered = [runner.answer(run) for run in runs]
        runner.release()
        entries = []
        for answers, scores in zip(answered, measures.score(answered), strict=True):
            spent = seconds_spent(answers.folder)
            metrics = benchmark.score(answers) | scores | {"characters": general.length(answers)}
            metrics[SECONDS] = Metric([spent and spent / len(benchmark.items)], "whole")
            entries.append(
                Entry(answers.name, metrics | general.mishaps(answers), answers.settings, answers.folder.name)
            )
        report = Report(benchmark.name, len(benchmark.items), arguments.grader, entries, _notes(benchmark))
        _save(report, root, benchmark.name + (f"-{Path(arguments.config).stem}" if arguments.config else ""))
    except OSError as error:
        raise SteerError(f"Cannot write {error.filename or root}: {error.strerror}. Run again to resume.") from error
    return report


def _grader(arguments: argparse.Namespace, runs: list[Run]) -> Grader | None:
    if arguments.grader is None:
        if arguments.grader_url:
            raise InputError("--grader-url needs --grader: name the model that the server runs.")
        return None
    if not BENCHMARKS[arguments.benchmark].is_graded:
        raise InputError(f"{arguments.benchmark} needs no grader: leave --grader out.")
    endpoint = servers.endpoint(arguments, arguments.grader_url or servers.OPENAI, "GRADER")
    assert endpoint is not None
    for run in runs:
        if models.same_model(arguments.grader, run.options.steering_models()):
            raise InputError(
                f"{arguments.grader} steers the run {run.name!r}, so it cannot also grade it: use another."
            )
    return Grader(arguments.grader, endpoint, arguments.output / VERDICTS)


def _claim(root: Path) -> None:
    if root.exists() and not (root / MARK).exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"{root} holds other files: give -o a new or empty folder.")
    root.mkdir(parents=True, exist_ok=True)
    (root / MARK).touch()


def _notes(benchmark: Benchmark) -> list[str]:
    ungraded = benchmark.is_graded and benchmark.setup.grader is None
    return [*benchmark.notes, *(["To grade these answers, run the same command with --grader."] if ungraded else [])]


def _save(report: Report, root: Path, name: str) -> None:
    from rewardsteer.evaluation.plot import plot

    (root / f"{name}.md").write_text(report.to_markdown() + "\n", encoding="utf-8")
    (root / f"{name}.json").write_text(json.dumps(report.to_dict(), indent=2) + "\n", encoding="utf-8")
    plot(report, root / f"{name}.png")
    say(f"Wrote {root / name}.md, .json and .png")
