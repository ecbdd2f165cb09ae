"""Compares methods, models or settings on a benchmark or on a user's own file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rewardsteer.config.models import MODEL_SETTINGS, OPENAI, ModelSettings, progress, same_model
from rewardsteer.core.settings import listed, read_settings
from rewardsteer.data.readers import READING_FLAGS, UTF_8, PathLike, Source
from rewardsteer.data.writing import replace_file, write_json
from rewardsteer.errors import InputError, SteerError, import_extra
from rewardsteer.evaluation import general
from rewardsteer.evaluation.benchmarks import alpaca
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, Setup
from rewardsteer.evaluation.benchmarks.catalogue import BENCHMARKS
from rewardsteer.evaluation.benchmarks.own_task import OwnTask
from rewardsteer.evaluation.experiments import EvalRun, read_runs
from rewardsteer.evaluation.grader import Grader
from rewardsteer.evaluation.measures import Column, Measures
from rewardsteer.evaluation.metrics import Metric
from rewardsteer.evaluation.report import SECONDS, Report, ReportEntry
from rewardsteer.evaluation.runner import EvalRunner, seconds_spent

RESULTS = "results"
MARK = ".rewardsteer-eval"
VERDICTS = "verdicts.sqlite"


def evaluate(
    task: PathLike,
    output: PathLike = RESULTS,
    *,
    metric: object = (),
    measure: object = (),
    sweep: Mapping[str, Sequence[Any]] | None = None,
    config: PathLike | None = None,
    limit: int | None = None,
    data: PathLike | Sequence[PathLike] = (),
    column: str | None = None,
    format: str | None = None,
    encoding: str = UTF_8,
    grader: str | None = None,
    grader_url: str | None = None,
    fluency_model: str = Setup.fluency_model,
    annotations: PathLike | None = None,
    **settings: Any,
) -> Report:
    """Compare runs on `task`, a benchmark's name or a file of prompts, and save the report in the folder `output`.

    The options and `settings` are the flags of `rewardsteer eval`. A list as `method` makes a run for each, and
    `sweep` maps other settings to their lists. A `metric` may be a function. Call it again to resume.
    """
    task = os.fspath(task)
    if annotations:
        return _annotated(task, Path(annotations))
    if task not in BENCHMARKS and not Path(task).is_file():
        raise InputError(f"{task} is neither a file nor a benchmark: the benchmarks are {', '.join(BENCHMARKS)}.")
    root = Path(output)
    runs = read_runs(task, config, settings, sweep or {})
    models = ModelSettings(**read_settings({name: settings.get(name) for name in MODEL_SETTINGS}, MODEL_SETTINGS, ""))
    measures = Measures(runs, models, listed(measure or []), listed(metric or []))
    judge = _grader(task, grader, grader_url, models, runs, root)
    setup = Setup([Path(path) for path in listed(data)], limit, judge, fluency_model, models.device)
    import_extra("matplotlib", "eval", "The report's plot")
    benchmark = _benchmark(task, setup, Source(Path(task), column, format, encoding, flags=READING_FLAGS))
    try:
        _claim(root)
        report = _compare(benchmark, runs, measures, root)
        _save(report, root, benchmark.name.replace(".", "-") + (f"-{Path(config).stem}" if config else ""))
    except OSError as error:
        raise SteerError(f"Cannot write {error.filename or root}: {error.strerror}. Run again to resume.") from error
    return report


def _benchmark(task: str, setup: Setup, own: Source) -> Benchmark:
    if task not in BENCHMARKS:
        if setup.data:
            raise InputError(f"--data is for a benchmark, and {task} is your own file: leave it out.")
        return OwnTask(setup, own)
    if (own.column, own.format, own.encoding) != (None, None, UTF_8):
        raise InputError(f"--column, --format and --encoding are for your own file, not for {task}: leave them out.")
    return BENCHMARKS[task](setup)


def _compare(benchmark: Benchmark, runs: list[EvalRun], measures: Measures, root: Path) -> Report:
    """Check everything, then answer, then score."""
    grader = benchmark.setup.grader
    runner = EvalRunner(benchmark, root)
    folders = runner.check(runs)
    measures.check(benchmark)
    if grader:
        benchmark.check_grader(grader)
    answered = [runner.answer(run, folder) for run, folder in zip(runs, folders, strict=True)]
    runner.release()
    metrics = measures.metrics(benchmark, answered)
    rewards = measures.rewards(benchmark, answered)
    entries = [
        _entry(answers, benchmark.score(answers) | _of_run(metrics, at) | _of_run(rewards, at))
        for at, answers in enumerate(answered)
    ]
    if benchmark.is_graded and grader is None:
        benchmark.notes["To grade these answers, run the same command with --grader."] = None
    return Report(
        benchmark.name, len(benchmark.items), grader.model if grader else None, entries, list(benchmark.notes)
    )


def _of_run(columns: Mapping[str, Column], at: int) -> dict[str, Metric]:
    return {title: metric for title, column in columns.items() if (metric := column[at])}


def _entry(answers: Answers, scores: Mapping[str, Metric]) -> ReportEntry:
    spent = seconds_spent(answers.folder)
    seconds = Metric([spent and spent / len(answers.turns[0])], "whole")
    metrics = {**scores, "characters": general.length(answers), SECONDS: seconds, **general.mishaps(answers)}
    return ReportEntry(answers.name, metrics, answers.settings, answers.folder.name)


def _annotated(task: str, path: Path) -> Report:
    """The report of verdicts that exist already."""
    if task != alpaca.AlpacaEval.name:
        raise InputError("--annotations is for alpaca-eval.")
    by_model = alpaca.read_annotations(path)
    notes: dict[str, None] = {}
    entries = []
    for name, rows in by_model.items():
        length = Metric([len(str(row["output_2"] or "")) for row in rows], digits=0, compared=False)
        entries.append(ReportEntry(name, alpaca.win_rates(rows, notes) | {"characters": length}, {}))
    return Report(task, max(map(len, by_model.values())), None, entries, list(notes))


def _grader(
    task: str, name: str | None, url: str | None, models: ModelSettings, runs: list[EvalRun], root: Path
) -> Grader | None:
    if name is None:
        if url:
            raise InputError("--grader-url needs --grader: name the model that the server runs.")
        return None
    if task not in BENCHMARKS or not BENCHMARKS[task].is_graded:
        raise InputError(f"{task} needs no grader: leave --grader out.")
    for run in runs:
        if same_model(name, run.config.steering_models):
            raise InputError(f"{name} steers the run {run.name!r}, so it cannot also grade it: use another.")
    return Grader(name, models.endpoint(url or OPENAI, "GRADER"), root / VERDICTS)


def _claim(root: Path) -> None:
    if root.exists() and not (root / MARK).exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"{root} holds other files: give -o a new or empty folder.")
    root.mkdir(parents=True, exist_ok=True)
    (root / MARK).touch()


def _save(report: Report, root: Path, name: str) -> None:
    from rewardsteer.evaluation.plot import plot

    replace_file(root / f"{name}.md", [report.to_markdown().encode(), b"\n"])
    write_json(root / f"{name}.json", report.to_dict())
    plot(report, root / f"{name}.png")
    progress.info("Wrote %s.md, .json and .png", root / name)
