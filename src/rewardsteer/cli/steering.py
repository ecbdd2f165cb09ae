"""The options that describe a request."""

import argparse
from collections.abc import Sequence
from typing import Any

from rewardsteer.cli import models
from rewardsteer.cli.specs import RewardSpec, parse_method, parse_threshold, parse_words, require_weight
from rewardsteer.methods.registry import METHODS
from rewardsteer.request import Options
from rewardsteer.rewards.base import Reward
from rewardsteer.rewards.constraints import constraints_from
from rewardsteer.rewards.formats import check_format
from rewardsteer.rewards.judge import Judge
from rewardsteer.rewards.requirement import Threshold
from rewardsteer.steerer import Steerer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_policy_arguments(parser)
    models.add_reward_arguments(parser)
    parser.add_argument("--method", metavar="NAME[:KEY=VALUE,...]", help=f"{', '.join(METHODS)}, or your module:Name")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--principle", **repeated, metavar="TEXT", help="a statement that a good answer makes true")
    parser.add_argument("--judge-model", metavar="ID", help="who judges the principles (default: --model)")
    parser.add_argument("--keywords", **repeated, metavar="A,B", help="require these words or phrases")
    parser.add_argument("--ban", **repeated, metavar="A,B", help="forbid these words or phrases")
    parser.add_argument("--max-words", type=int, metavar="N", help="require at most this many words")
    parser.add_argument("--regex", **repeated, metavar="R", help="require this pattern; anchor it to match it all")
    parser.add_argument("--require", **repeated, metavar="'ID:LABEL<0.2'", help="require a threshold on a reward")
    parser.add_argument(
        "--soft", action="store_true", help="treat --keywords, --ban, --max-words and --regex as rewards"
    )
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
        self._thresholds = [parse_threshold(text) for text in arguments.require]
        self._all_specs = [*self._specs, *(threshold.reward for threshold in self._thresholds)]
        self._method = parse_method(arguments.method) if arguments.method is not None else None
        self._constraints = constraints_from(
            parse_words(arguments.keywords) if arguments.keywords else None,
            parse_words(arguments.ban) if arguments.ban else None,
            arguments.max_words,
            arguments.regex,
        )
        check_format(arguments.reward_format)
        for spec in self._specs:
            require_weight(spec)

    def unloaded(self) -> dict[str, Any]:
        stand_ins = {spec[:2]: _stand_in(spec) for spec in self._all_specs}
        return self._options([stand_ins[spec[:2]] for spec in self._all_specs], None)

    def load(self) -> dict[str, Any]:
        arguments = self._arguments
        load_judge = (
            arguments.principle and arguments.judge_model and models.find_model(arguments, arguments.judge_model)
        )
        return self._options(models.load_rewards(arguments, self._all_specs), load_judge() if load_judge else None)

    def _options(self, rewards: Sequence[Reward], judge: Steerer | None) -> dict[str, Any]:
        arguments, count = self._arguments, len(self._specs)
        soft: list[Reward] = [models.weighted(self._specs, rewards[:count])] if count else []
        soft += [Judge(principle, model=judge) for principle in arguments.principle]
        hard: list[Reward] = [
            Threshold(reward, spec.comparison, spec.limit)
            for spec, reward in zip(self._thresholds, rewards[count:], strict=True)
        ]
        (soft if arguments.soft else hard).extend(self._constraints)
        options = {name: getattr(arguments, name) for name in Options.__annotations__}
        return options | {"method": self._method, "reward": sum(soft) if soft else None, "require": hard}


def _stand_in(spec: RewardSpec) -> Reward:
    if spec.own is not None:
        return spec.own
    reward = Reward()
    reward.name = spec.model if spec.label is None else f"{spec.model}:{spec.label}"
    return reward
