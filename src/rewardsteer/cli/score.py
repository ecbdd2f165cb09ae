"""Score responses to a prompt."""

import argparse
import os.path

from rewardsteer.cli import flags
from rewardsteer.cli.console import Status, say, show, show_json, text_or_input
from rewardsteer.config.models import MODEL_SETTINGS
from rewardsteer.config.run_config import RUN_SETTINGS, STEERING_SETTINGS, RunConfig
from rewardsteer.config.scorer import Scorer
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.result import Score
from rewardsteer.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `rewardsteer score`."""
    parser.add_argument("prompt", metavar="PROMPT", help="- reads it from standard input")
    parser.add_argument("responses", nargs="*", metavar="RESPONSE", help="default: one, from standard input")
    parser.add_argument("--json", action="store_true", help="print each response's reward, parts and verdict as JSON")
    scoring = [name for name in (*STEERING_SETTINGS, "system") if name != "method"]
    flags.add_flags(parser, {name: RUN_SETTINGS[name] for name in scoring}, "scoring")
    flags.add_model_flags(parser, *MODEL_SETTINGS)


def run(arguments: argparse.Namespace) -> Status:
    """Print a line for each response."""
    config = RunConfig.parse(flags.given(arguments))
    load_scorer = Scorer.check(config)
    prompt, responses = _texts(arguments.prompt, arguments.responses)
    conversation = Conversation.parse(prompt, config.sampling.get("system"))
    scores = event_loop.run(load_scorer().score(conversation, responses))
    for note in scores[-1].notes:
        say(note)
    if arguments.json:
        show_json([{"response": text, **score.to_dict()} for text, score in zip(responses, scores, strict=True)])
    else:
        show("\n".join(_line(score, config.steer.has_requirements) for score in scores))
    return Status.DONE if all(score.satisfied for score in scores) else Status.UNMET


def _texts(prompt: str, responses: list[str]) -> tuple[str, list[str]]:
    if not responses and "." in prompt and os.path.isfile(prompt):  # noqa: PTH113 (Path's raises on a long prompt.)
        raise InputError(f"{prompt} is a file, and the prompt must be a text: give it as - and pipe the file in.")
    given: list[str | None] = [*responses] or [None]
    if sum(text in ("-", None) for text in (prompt, *given)) > 1:
        raise InputError("Only one text can come from standard input: give the others as arguments.")
    return text_or_input(prompt, "prompt"), [text_or_input(text, "response") for text in given]


def _line(score: Score, with_verdict: bool) -> str:
    reward = [] if score.reward is None else [f"{score.reward:.6g}"]
    verdict = "met" if score.satisfied else f"unmet: {'; '.join(score.unmet)}"
    return "\t".join([*reward, verdict] if with_verdict else reward)
