"""Scores a file of prompts and responses, in a job that can be stopped at any moment and resumed."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewardsteer.batch.input import Input
from rewardsteer.batch.manifest import SCORES, Manifest
from rewardsteer.batch.output import Output
from rewardsteer.batch.progress import write_rows
from rewardsteer.batch.rows import option_columns, require_columns
from rewardsteer.batch.scoring import RowScorer
from rewardsteer.batch.settings import needed_columns, resumed, stored_settings, todays_defaults
from rewardsteer.batch.work import Fields, work_here
from rewardsteer.config.run_config import RunConfig
from rewardsteer.config.steer_spec import STEER_SETTINGS
from rewardsteer.core.result import Score
from rewardsteer.data.readers import READING_FLAGS, UTF_8, PathLike, Source, column_key
from rewardsteer.errors import InputError

RESPONSE_COLUMNS = ("response", "completion", "output", "text")
RULE_COLUMNS = [name for name in STEER_SETTINGS if name != "method"]
UNSCORED: Fields = Score(None, {}, False, []).to_dict() | {"error": None}


@dataclass(frozen=True)
class ScoreSummary:
    """How many rows a file has, how many could not be scored, and how many miss a requirement."""

    rows: int
    failed: int
    unmet: int


def score_file(
    path: PathLike,
    output: PathLike,
    *,
    column: str | None = None,
    response_column: str | None = None,
    format: str | None = None,
    encoding: str = UTF_8,
    **settings: Any,
) -> ScoreSummary:
    """Score the response in each row of the file at `path`, and write the scores to `output`. Call it again to resume.

    The options and `settings` are the flags of `rewardsteer score --file`.
    """
    config = RunConfig.parse(settings)
    rows = Input(Source(Path(path), column, format, encoding, flags=READING_FLAGS))
    responses = _response_column(rows, response_column)
    _check(config, rows)
    stored = stored_settings(config, {"column": column, "response_column": responses})
    out = Output(Path(output), rows.fingerprints)
    today = Manifest(SCORES, stored, [*UNSCORED], ["system", *RULE_COLUMNS], todays_defaults(config))
    with out.claim(today):
        if out.unanswered:
            scorer = _scorer(resumed(config, out.manifest, today), out.manifest, rows, responses)
            write_rows(out, work_here(scorer, rows.pending(out.is_answered)), UNSCORED)
        out.sort()
        rows.warn_if_changed()
        outcomes = Counter("failed" if row["error"] else "met" if row["satisfied"] else "unmet" for row in out.rows())
    return ScoreSummary(len(rows), outcomes["failed"], outcomes["unmet"])


def _response_column(rows: Input, given: str | None) -> str | None:
    """The column of the responses, or None if they are the last turns of the messages."""
    usual = [name for name in RESPONSE_COLUMNS if name not in rows.source.prompt_columns]
    wanted = usual if given is None else [column_key(given)]
    found = next((name for name in wanted if name in rows.columns), None)
    if found is None and (given is not None or "messages" not in rows.columns):
        lacks = f"{rows.source.path} has no column named {' or '.join(wanted)}"
        raise InputError(f"{lacks} (it has {', '.join(rows.columns[:20])}): name the responses with --response-column.")
    return found


def _check(config: RunConfig, rows: Input) -> None:
    require_columns(needed_columns(config), rows.columns, rows.source.path)
    rows_steer = bool(option_columns(rows.columns, RULE_COLUMNS, rows.source.prompt_columns))
    if not (config.steer.has_rewards or config.steer.has_requirements or rows_steer):
        raise InputError("There is nothing to score with: pass --reward or a requirement.")
    if not _measures_a_label(config):
        config.check(rows_steer)


def _measures_a_label(config: RunConfig) -> bool:
    """Whether the one reward is a label without a weight, which is being measured and not maximised."""
    specs = [config.rewards[name] for name in config.steer.weights]
    return len(specs) == 1 and specs[0].lacks_weight


def _scorer(config: RunConfig, manifest: Manifest, rows: Input, responses: str | None) -> RowScorer:
    load_policy = config.models.find_policy() if config.asks_policy else None
    return RowScorer(
        config.load_rewards(),
        load_policy().backend if load_policy else None,
        manifest.option_columns,
        rows.source.prompt_columns,
        responses,
        soft="soft" in config.given,
        high_is_bad=_measures_a_label(config),
    )
