"""Answer one prompt."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from rewardsteer.cli import flags
from rewardsteer.cli.console import Status, describe, say, show, show_json, text_or_input
from rewardsteer.config.run_config import RunConfig
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Prompt
from rewardsteer.core.result import Result
from rewardsteer.errors import InputError, SteerError
from rewardsteer.methods.sample import Sample
from rewardsteer.request.request import Request
from rewardsteer.rewards.base import WeightedSum
from rewardsteer.rewards.requirements.requirement_set import Requirements
from rewardsteer.steerer import Steerer
from rewardsteer.view import trace_page

CALIBRATION_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of `rewardsteer generate`."""
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="default: standard input")
    parser.add_argument("--prefill", metavar="TEXT", help="the start of the answer")
    parser.add_argument(
        "--calibrate", action="store_true", help="first put the rewards on one scale, on sample answers"
    )
    parser.add_argument("--compare", action="store_true", help="also show the unguided answer")
    parser.add_argument("--trace", type=Path, metavar="FILE.html", help="write a page that shows the search")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    flags.add_run_flags(parser)


def run(arguments: argparse.Namespace) -> Status:
    """Print the answer as it becomes final, and the search's progress beside it."""
    config = RunConfig.parse(flags.given(arguments))
    config.check()
    prompt = _prompt(arguments)
    if arguments.trace:
        _check_trace_path(arguments.trace)
    load_policy = config.models.find_policy(Request.parse(prompt, config.plain_options))
    request = Request.parse(prompt, config.load_rewards().options())
    steerer = load_policy()
    if arguments.calibrate:
        request = _calibrated(steerer, request, prompt, config)
    if arguments.compare:
        result = _compare(steerer, request, arguments.json)
    else:
        result = _follow(steerer, request, show_text=not arguments.json)
        if arguments.json:
            show_json(result.to_dict())
    if arguments.trace:
        _write_trace(arguments.trace, request, result)
    for note in result.notes:
        say(note)
    say(f"{_heading(result)}, {len(result.token_ids)} tokens in {result.stats.seconds:.1f} s, seed {result.seed}")
    return Status.DONE if result.satisfied else Status.UNMET


def _prompt(arguments: argparse.Namespace) -> Prompt:
    text = text_or_input(arguments.prompt, "prompt")
    if arguments.prefill is None:
        return text
    return [{"role": "user", "content": text}, {"role": "assistant", "content": arguments.prefill}]


def _calibrated(steerer: Steerer, request: Request, prompt: Prompt, config: RunConfig) -> Request:
    """The sample answers are drawn as the answer will be, but they are shorter and never greedy."""
    if request.reward is None:
        return request
    sampling = request.sampling
    length = max(sampling.min_tokens, min(CALIBRATION_TOKENS, sampling.max_tokens))
    options = config.sampling
    options.update(max_tokens=length, temperature=sampling.exploring_temperature, seed=0)
    return replace(request, reward=WeightedSum(steerer.calibrate(request.reward, [prompt], **options).terms))


def _check_trace_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write a trace to {path}: name an .html file in a folder that exists.")


def _write_trace(path: Path, request: Request, result: Result) -> None:
    try:
        path.write_bytes(trace_page(request.conversation, result).encode())
    except OSError as error:
        raise SteerError(f"Cannot write {path} ({error.strerror}): run again with --seed {result.seed}.") from None


def _follow(steerer: Steerer, request: Request, show_text: bool) -> Result:
    mid_answer = False  # On a terminal, progress would then land inside the text.
    for update in steerer.stream_request(request):
        if update.text and show_text:
            show(update.text, end="")
            mid_answer = sys.stdout.isatty()
        elif update.event and not mid_answer and (line := describe(update.event)):
            say(line)
    assert update.result is not None
    if show_text and update.result.satisfied:
        show("")
    return update.result


def _compare(steerer: Steerer, request: Request, as_json: bool) -> Result:
    with event_loop.running(steerer.answer(replace(request, method=Sample(), requirements=Requirements()))) as pending:
        steered = _follow(steerer, request, show_text=False)
        unguided = pending.result()
    if as_json:
        show_json(steered.to_dict() | {"unguided": unguided.to_dict()})
    else:
        show(f"--- Unguided: {_heading(unguided)}\n{unguided.text}\n\n--- Steered: {_heading(steered)}\n{steered.text}")
    return steered


def _heading(result: Result) -> str:
    if not result.satisfied:
        return f"{result.method['name']}, withheld (unmet: {'; '.join(result.unmet)})"
    reward = "" if result.reward is None else f", reward {result.reward:.3f}"
    return f"{result.method['name']}{reward}{', cut at the token limit' if result.finish_reason == 'length' else ''}"
