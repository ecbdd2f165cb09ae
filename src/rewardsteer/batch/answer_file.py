"""Answers a file of prompts, in a job that can be stopped at any moment and resumed."""

import logging
import sys
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rewardsteer.batch.answerer import UNANSWERED, Answerer, answers_manifest
from rewardsteer.batch.cluster import check_ray, work_on_ray
from rewardsteer.batch.exports import Exports
from rewardsteer.batch.input import Input
from rewardsteer.batch.manifest import Manifest
from rewardsteer.batch.output import Output
from rewardsteer.batch.progress import write_rows
from rewardsteer.batch.rows import option_columns, require_columns
from rewardsteer.batch.settings import needed_columns, resumed
from rewardsteer.batch.work import Done, work_here
from rewardsteer.config.models import progress
from rewardsteer.config.run_config import RunConfig
from rewardsteer.config.steer_spec import STEER_SETTINGS
from rewardsteer.data.readers import READING_FLAGS, UTF_8, PathLike, Source
from rewardsteer.errors import InputError
from rewardsteer.methods.beams import BestOfN

log = logging.getLogger("rewardsteer")


@dataclass(frozen=True)
class BatchSummary:
    """How a job's rows ended, and how many pairs and examples it exported. Those not asked for are None."""

    rows: int
    failed: int
    withheld: int
    cut_off: int  # at max_tokens
    pairs: int | None
    examples: int | None


def answer_file(
    path: PathLike,
    output: PathLike,
    *,
    column: str | None = None,
    format: str | None = None,
    encoding: str = UTF_8,
    pairs: PathLike | None = None,
    min_margin: float | None = None,
    pairs_per_prompt: int | None = None,
    sft: PathLike | None = None,
    min_reward: float | None = None,
    ray: str | bool | None = None,
    workers: int | None = None,
    **settings: Any,
) -> BatchSummary:
    """Answer each row of the file at `path`, and write the results to `output` as JSON lines. Call it again to resume.

    The options and `settings` are the flags of `rewardsteer batch`. `ray` is True or a cluster's address.
    """
    config = RunConfig.parse(settings)
    exports = Exports(
        Path(pairs) if pairs else None, min_margin, pairs_per_prompt, Path(sft) if sft else None, min_reward
    )
    check_ray(ray, workers)
    rows = Input(Source(Path(path), column, format, encoding, flags=READING_FLAGS))
    _check(config, rows, exports)
    today = answers_manifest(config, {"column": column}, for_pairs=bool(pairs))
    out = Output(Path(output), rows.fingerprints, exports.paths)
    with out.claim(today):
        if exports.needs_candidates and "candidates" not in out.manifest.fields:
            raise InputError(f"{output} is from version 0.1.0, which kept one pair a row: use --pairs alone with it.")
        if out.unanswered:
            if out.manifest.has_earlier_defaults(today):
                progress.info("This job keeps the defaults that it began with.")
            with redirect_stdout(sys.stderr):  # Ray prints its warnings there.
                write_rows(out, _answers(resumed(config, out.manifest, today), rows, out, ray, workers), UNANSWERED)
        out.sort()
        rows.warn_if_changed()
        return _export(out, exports)


def _check(config: RunConfig, rows: Input, exports: Exports) -> None:
    require_columns(needed_columns(config), rows.columns, rows.source.path)
    rows_steer = bool(option_columns(rows.columns, [*STEER_SETTINGS], rows.source.prompt_columns))
    method = config.check(more_requirements=rows_steer)
    steers = config.steer.has_rewards or config.steer.has_requirements or rows_steer
    if exports.pairs and not (method.needs_reward if config.steer.method else steers):
        raise InputError("--pairs needs a method that compares answers: leave out --method, and pass --reward.")
    if exports.min_reward is not None and not (config.steer.has_rewards or rows_steer):
        raise InputError("--min-reward needs a reward: pass --reward.")


def _answers(
    config: RunConfig, rows: Input, out: Output, ray: str | bool | None, workers: int | None
) -> Generator[Done, None, None]:
    if columns := option_columns(rows.columns, out.manifest.option_columns, rows.source.prompt_columns):
        progress.info("These columns set each row's options: %s", ", ".join(columns))
    pending = rows.pending(out.is_answered)
    if not ray:
        return work_here(_answerer(config, out.manifest, rows.source.prompt_columns), pending)
    load = partial(_answerer_elsewhere, config.given, out.manifest, rows.source.prompt_columns)
    address = ray if isinstance(ray, str) else None
    return work_on_ray(pending, out.unanswered, load, address, workers, on_cpu=config.models.device == "cpu")


def _answerer(config: RunConfig, manifest: Manifest, prompt_columns: Sequence[str]) -> Answerer:
    load_policy = config.models.find_policy()
    defaults = config.load_rewards()
    return Answerer(load_policy(), defaults, manifest, prompt_columns, soft="soft" in config.given)


def _answerer_elsewhere(given: Mapping[str, Any], manifest: Manifest, prompt_columns: Sequence[str]) -> Answerer:
    """A worker reads the settings itself, since what the user's modules define may not survive pickling."""
    return _answerer(RunConfig.parse(given), manifest, prompt_columns)


def _export(out: Output, exports: Exports) -> BatchSummary:
    outcomes: Counter[str] = Counter()
    methods: set[str] = set()
    for row in out.rows():
        outcomes[row["finish_reason"]] += 1
        if row["pair"]:
            methods.add(row["method"]["name"])
    if exports.pairs and (others := methods - {BestOfN.name}):
        log.warning("Pairs from %s may share their openings. Those from best-of-n are drawn apart.", min(others))
    return BatchSummary(
        outcomes.total(), outcomes["error"], outcomes["unmet"], outcomes["length"], *exports.write(out.rows)
    )
