"""The options that describe a request."""

import argparse
from collections.abc import Sequence
from typing import Any

from rewardsteer.cli import models
from rewardsteer.cli.specs import RewardSpec, parse_method, require_weight
from rewardsteer.methods.registry import METHODS
from rewardsteer.request import Options
from rewardsteer.rewards.base import Reward
from rewardsteer.rewards.formats import check_format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_policy_arguments(parser)
    models.add_reward_arguments(parser)
    parser.add_argument("--method", metavar="NAME[:KEY=VALUE,...]", help=f"{', '.join(METHODS)}, or your module:Name")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: 1024")
    parser.add_argument("--min-tokens", type=int, metavar="N", help="forbid the end token before this many")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: the method's")
    parser.add_argument("--top-k", type=int, metavar="K", help="default: 40; 0 keeps all tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="default: 1")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; repeatable")
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="for reasoning models")
    parser.add_argument("--seed", type=int, metavar="N", help="default: random, and reported")


class Steering:
    """The request's options, first with stand-ins for its models so that it can be checked before they load."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._specs = arguments, models.reward_specs(arguments)
        self._method = parse_method(arguments.method) if arguments.method is not None else None
        check_format(arguments.reward_format)
        for spec in self._specs:
            require_weight(spec)

    def unloaded(self) -> dict[str, Any]:
        return self._options([_stand_in(spec) for spec in self._specs])

    def load(self) -> dict[str, Any]:
        return self._options(models.load_rewards(self._arguments, self._specs))

    def _options(self, rewards: Sequence[Reward]) -> dict[str, Any]:
        options = {name: getattr(self._arguments, name) for name in Options.__annotations__}
        return options | {"method": self._method, "reward": models.weighted(self._specs, rewards) if rewards else None}


def _stand_in(spec: RewardSpec) -> Reward:
    return spec.own or Reward()
