"""Score responses to a prompt, or a file of them."""

import argparse
import os.path
from pathlib import Path

from rewardsteer.batch.score_file import RESPONSE_COLUMNS, score_file
from rewardsteer.cli import flags
from rewardsteer.cli.console import Status, say, show, show_json, text_or_input
from rewardsteer.cli.files import add_reading_flags, reading_options
from rewardsteer.config.models import MODEL_SETTINGS
from rewardsteer.config.run_config import RUN_SETTINGS, STEERING_SETTINGS, RunConfig
from rewardsteer.config.scorer import Scorer
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.result import Score
from rewardsteer.errors import InputError
from rewardsteer.request.request import Request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `rewardsteer score`."""
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="- reads it from standard input")
    parser.add_argument("responses", nargs="*", metavar="RESPONSE", help="default: one, from standard input")
    parser.add_argument("--json", action="store_true", help="print each response's reward, parts and verdict as JSON")
    parser.add_argument("--file", type=Path, metavar="FILE", help="score its prompts and responses instead")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.jsonl", help="for the scores of --file")
    parser.add_argument("--response-column", metavar="NAME", help=f"default: {', '.join(RESPONSE_COLUMNS)}")
    add_reading_flags(parser)
    scoring = [name for name in (*STEERING_SETTINGS, "system") if name != "method"]
    flags.add_flags(parser, {name: RUN_SETTINGS[name] for name in scoring}, "scoring")
    flags.add_model_flags(parser, *MODEL_SETTINGS)


def run(arguments: argparse.Namespace) -> Status:
    """Score the given responses, or those of a file."""
    if (arguments.prompt is None) == (arguments.file is None) or (arguments.file is None) != (arguments.output is None):
        raise InputError("Give either a prompt and its responses, or --file FILE -o OUT.jsonl.")
    return _score_file(arguments) if arguments.file else _score_responses(arguments)


def _score_file(arguments: argparse.Namespace) -> Status:
    options = reading_options(arguments) | flags.given(arguments)
    summary = score_file(arguments.file, arguments.output, response_column=arguments.response_column, **options)
    say(f"Rows: {summary.rows:,} in all, {summary.failed:,} failed, {summary.unmet:,} miss a requirement")
    return Status.BAD_ROWS if summary.failed else Status.UNMET if summary.unmet else Status.DONE


def _score_responses(arguments: argparse.Namespace) -> Status:
    config = RunConfig.parse(flags.given(arguments))
    load_scorer = Scorer.check(config)
    prompt, responses = _texts(arguments.prompt, arguments.responses)
    Conversation.parse(prompt)  # before the models load
    scorer = load_scorer()
    scores = event_loop.run(scorer.score(Request.parse(prompt, scorer.defaults.options()), responses))
    for note in scores[-1].notes:
        say(note)
    if arguments.json:
        show_json([{"response": text, **score.to_dict()} for text, score in zip(responses, scores, strict=True)])
    else:
        show("\n".join(_line(score, config.steer.has_requirements) for score in scores))
    return Status.DONE if all(score.satisfied for score in scores) else Status.UNMET


def _texts(prompt: str, responses: list[str]) -> tuple[str, list[str]]:
    if not responses and "." in prompt and os.path.isfile(prompt):  # noqa: PTH113 (Path's raises on a long prompt.)
        raise InputError(f"{prompt} is a file, not a prompt: to score its rows, pass --file {prompt} -o OUT.jsonl.")
    given: list[str | None] = [*responses] or [None]
    if sum(text in ("-", None) for text in (prompt, *given)) > 1:
        raise InputError("Only one text can come from standard input: give the others as arguments.")
    return text_or_input(prompt, "prompt"), [text_or_input(text, "response") for text in given]


def _line(score: Score, with_verdict: bool) -> str:
    reward = [] if score.reward is None else [f"{score.reward:.6g}"]
    verdict = "met" if score.satisfied else f"unmet: {'; '.join(score.unmet)}"
    return "\t".join([*reward, verdict] if with_verdict else reward)
