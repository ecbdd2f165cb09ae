"""The options that describe a request."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from rewardsteer.cli import models, servers
from rewardsteer.cli.specs import RewardSpec, parse_method, parse_reward, require_weight
from rewardsteer.config.steer_spec import Defaults, SteerSpec
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.errors import InputError
from rewardsteer.methods.registry import METHODS
from rewardsteer.rewards.formats import check_format
from rewardsteer.rewards.judge import Judge


def add_arguments(parser: argparse.ArgumentParser, method_action: str = "store") -> None:
    models.add_policy_arguments(parser)
    models.add_reward_arguments(parser)
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument(
        "--method",
        action=method_action,
        metavar="NAME[:KEY=VALUE,...]",
        help=f"{', '.join(METHODS)}, or your module:Name",
    )
    parser.add_argument("--principle", **repeated, metavar="TEXT", help="a statement that a good answer makes true")
    parser.add_argument("--judge-model", metavar="ID", help="who judges the principles (default: --model)")
    parser.add_argument("--judge-url", metavar="URL", help="a server that runs --judge-model")
    parser.add_argument("--keywords", **repeated, metavar="A,B", help="require these words or phrases")
    parser.add_argument("--ban", **repeated, metavar="A,B", help="forbid these words or phrases")
    parser.add_argument("--max-words", type=int, metavar="N", help="require at most this many words")
    parser.add_argument("--regex", **repeated, metavar="R", help="require this pattern; anchor it to match it all")
    parser.add_argument("--require", **repeated, metavar="'ID:LABEL<0.2'", help="require a threshold on a reward")
    parser.add_argument("--soft", action="store_true", help="make rewards of --keywords, --ban, --max-words, --regex")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: 1024")
    parser.add_argument("--min-tokens", type=int, metavar="N", help="forbid the end token before this many")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: the method's")
    parser.add_argument("--top-k", type=int, metavar="K", help="default: 40; 0 keeps all tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="default: 1")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; repeatable")
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="for reasoning models")
    parser.add_argument("--seed", type=int, metavar="N", help="default: random, and reported")


@dataclass(frozen=True)
class RunConfig:
    """What the flags ask for, before any model has loaded."""

    arguments: argparse.Namespace
    steer: SteerSpec
    specs: Mapping[str, RewardSpec]

    @classmethod
    def read(cls, arguments: argparse.Namespace) -> Self:
        check_format(arguments.reward_format)
        if arguments.judge_url and not arguments.judge_model:
            raise InputError("--judge-url needs --judge-model: name the model that the server runs.")
        weighted = [parse_reward(text) for text in arguments.reward]
        for spec in weighted:
            require_weight(spec)
        described = {
            "method": None if arguments.method is None else parse_method(arguments.method),
            "weights": models.weights_of(weighted),
            "principles": arguments.principle,
            "keywords": ",".join(arguments.keywords) if arguments.keywords else None,
            "ban": ",".join(arguments.ban) if arguments.ban else None,
            **{key: getattr(arguments, key) for key in ("max_words", "regex", "require")},
        }
        steer = SteerSpec.parse(described, arguments.soft)
        compared = [parse_reward(comparison.reward) for comparison in steer.comparisons]
        return cls(arguments, steer, {spec.name: spec for spec in weighted + compared})

    def unloaded(self) -> Defaults:
        """With stand-ins for the models, so that requests can be checked before they load."""
        return Defaults(self.steer, {name: spec.stand_in() for name, spec in self.specs.items()}, self._sampling())

    def find(self) -> Callable[[], Defaults]:
        """Check the rewards' models. Calling the result loads them."""
        arguments, judge_model = self.arguments, self.arguments.judge_model
        server = servers.endpoint(arguments, arguments.judge_url, "JUDGE")
        load_judge = models.find_model(arguments, judge_model, server) if judge_model else lambda: None
        principles = {name: spec.principle for name, spec in self.specs.items() if spec.principle}
        load_rewards = models.find_rewards(
            arguments, {n: spec for n, spec in self.specs.items() if n not in principles}
        )

        def load() -> Defaults:
            rewards, judge = load_rewards(), load_judge()
            rewards |= {name: Judge(principle, model=judge, name=name) for name, principle in principles.items()}
            return Defaults(self.steer, rewards, self._sampling(), judge)

        return load

    def load(self) -> Defaults:
        return self.find()()

    def steering_models(self) -> list[str]:
        judge = self.arguments.judge_model or models.policy_name(self.arguments)
        return [*(spec.model for spec in self.specs.values()), *([judge] if self.steer.principles else [])]

    def _sampling(self) -> dict[str, Any]:
        names = ("system", "seed", *(field.name for field in fields(SamplingParams)))
        return {name: value for name in names if (value := getattr(self.arguments, name, None)) is not None}
