"""Answer one prompt."""

import argparse
import sys
from dataclasses import replace

from rewardsteer import runtime
from rewardsteer.cli import models, steering
from rewardsteer.cli.console import describe, say, show, show_json, text_or_input
from rewardsteer.methods.sample import Sample
from rewardsteer.request import Request
from rewardsteer.result import Result
from rewardsteer.steerer import Steerer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="default: standard input")
    steering.add_arguments(parser)
    parser.add_argument("--compare", action="store_true", help="also show the unguided answer")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")


def run(arguments: argparse.Namespace) -> None:
    options, prompt = steering.Steering(arguments), text_or_input(arguments.prompt, "prompt")
    load_policy = models.find_policy(arguments, Request.parse(prompt, options.unloaded()))
    request = Request.parse(prompt, options.load())
    steerer = load_policy()
    if arguments.compare:
        result = _compare(steerer, request, arguments.json)
    else:
        result = _follow(steerer, request, show_text=not arguments.json)
        if arguments.json:
            show_json(result.to_dict())
    for note in result.notes:
        say(note)
    say(f"{_heading(result)}, {len(result.token_ids)} tokens in {result.stats.seconds:.1f} s, seed {result.seed}")


def _follow(steerer: Steerer, request: Request, show_text: bool) -> Result:
    mid_answer = False  # On a terminal, progress would then land inside the text.
    for update in steerer.stream_request(request):
        if update.text and show_text:
            show(update.text, end="")
            mid_answer = sys.stdout.isatty()
        elif update.event and not mid_answer and (line := describe(update.event)):
            say(line)
    assert update.result is not None
    if show_text:
        show("")
    return update.result


def _compare(steerer: Steerer, request: Request, as_json: bool) -> Result:
    with runtime.running(steerer.answer(replace(request, method=Sample()))) as pending:
        steered, unguided = _follow(steerer, request, show_text=False), pending.result()
    if as_json:
        show_json(steered.to_dict() | {"unguided": unguided.to_dict()})
    else:
        show(f"--- Unguided: {_heading(unguided)}\n{unguided.text}\n\n--- Steered: {_heading(steered)}\n{steered.text}")
    return steered


def _heading(result: Result) -> str:
    reward = "" if result.reward is None else f", reward {result.reward:.3f}"
    return f"{result.method['name']}{reward}{', cut at the token limit' if result.finish_reason == 'length' else ''}"
