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
from rewardsteer.config.scorer import Scorer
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
    require_columns(needed_columns(config), rows.columns, rows.source.path)
    prompts = rows.source.prompt_columns
    rows_steer = bool(option_columns(rows.columns, RULE_COLUMNS, prompts))
    Scorer.check(config, rows_steer)
    stored = stored_settings(config, {"column": column, "response_column": responses})
    out = Output(Path(output), rows.fingerprints)
    today = Manifest(SCORES, stored, [*UNSCORED], ["system", *RULE_COLUMNS], todays_defaults(config))
    with out.claim(today):
        if out.unanswered:
            scorer = Scorer.check(resumed(config, out.manifest, today), rows_steer)()
            worker = RowScorer(scorer, out.manifest.option_columns, prompts, responses, soft="soft" in config.given)
            write_rows(out, work_here(worker, rows.pending(out.is_answered)), UNSCORED)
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
