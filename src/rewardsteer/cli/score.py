"""Score responses to a prompt."""

import argparse

from rewardsteer.cli import models
from rewardsteer.cli.console import say, show, show_json, text_or_input
from rewardsteer.cli.specs import parse_reward, require_weight
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation, check_text
from rewardsteer.core.lease import CacheLease
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, WeightedSum
from rewardsteer.rewards.formats import check_format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="- reads it from standard input")
    parser.add_argument("responses", nargs="*", metavar="RESPONSE", help="default: one, from standard input")
    models.add_reward_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--json", action="store_true", help="print each response's reward and its parts as JSON")


def run(arguments: argparse.Namespace) -> None:
    specs = [parse_reward(text) for text in arguments.reward]
    if not specs:
        raise InputError("There is nothing to score with: pass --reward.")
    for spec in specs if len(specs) > 1 else ():  # A lone label is being measured, not maximised.
        require_weight(spec)
    check_format(arguments.reward_format)
    given = arguments.responses or [None]
    if sum(text in ("-", None) for text in (arguments.prompt, *given)) > 1:
        raise InputError("Only one text can come from standard input: give the others as arguments.")
    conversation = Conversation.parse(text_or_input(arguments.prompt, "prompt"), arguments.system)
    responses = [Response(check_text("A response", text_or_input(text, "response"))) for text in given]

    rewards = models.find_rewards(arguments, {spec.name: spec for spec in specs})()
    reward = sum((weight * rewards[name] for name, weight in models.weights_of(specs).items()), WeightedSum({}))
    with CacheLease() as lease:
        context = Context(conversation, lease, high_is_bad=specs[0].label is not None and specs[0].weight is None)
        scored = event_loop.run(reward.explain(responses, context))
    for note in context.notes:
        say(note)
    if arguments.json:
        rows = zip(responses, scored, strict=True)
        show_json([{"response": each.text, "reward": score, "rewards": own} for each, (score, own) in rows])
    else:
        show("\n".join(f"{score:.6g}" for score, _ in scored))
