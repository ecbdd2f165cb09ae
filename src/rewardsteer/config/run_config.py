"""The one configuration of a run: its models, its rewards and its options, checked without a prompt or any weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from rewardsteer.config.defaults import Defaults
from rewardsteer.config.models import MODEL_SETTINGS, ModelSettings
from rewardsteer.config.requirement_kinds import REQUIREMENT_KINDS, Form, keys_in_form
from rewardsteer.config.reward_spec import RewardSpec, parse_reward, parse_rewards, weights_of
from rewardsteer.config.steer_spec import STEER_SETTINGS, SteerSpec
from rewardsteer.config.user_code import parse_method
from rewardsteer.core.settings import Help, Setting, read_settings
from rewardsteer.errors import InputError
from rewardsteer.methods.base import Method
from rewardsteer.request.options import OPTION_SETTINGS, CheckedOptions, choose_method
from rewardsteer.rewards.judge import Judge

STEERING_SETTINGS = {
    "method": STEER_SETTINGS["method"],
    "reward": Setting(
        object,
        Help("ID[:LABEL][=WEIGHT]", "a reward model, a classifier's label or your module:Name; repeat it for a sum"),
        many=True,
    ),
    "principle": STEER_SETTINGS["principles"],
    **{key: STEER_SETTINGS[key] for key in (*REQUIREMENT_KINDS, "require")},
    "soft": Setting(bool, Help("", "count the requirements as rewards, but for --require"), default=False),
}
RUN_SETTINGS = MODEL_SETTINGS | STEERING_SETTINGS | OPTION_SETTINGS


@dataclass(frozen=True)
class RunConfig:
    """What a command is asked to do. Flags, TOML tables and Python keywords all have the names in `RUN_SETTINGS`."""

    given: Mapping[str, Any]  # What was set, each value as its setting's kind. Parsing it again gives the same.
    models: ModelSettings
    steer: SteerSpec
    rewards: Mapping[str, RewardSpec]

    @classmethod
    def parse(cls, settings: Mapping[str, Any], where: str = "the settings") -> Self:
        """Read flat settings, whose values are typed or are text. `check` then says whether they can answer."""
        given = read_settings(settings, RUN_SETTINGS, where)
        if "base_url" in given and "model" not in given:
            raise InputError(
                "--base-url needs --model: the hub id or folder of what the server runs, or a chat API's name."
            )
        models = ModelSettings(**{name: given[name] for name in MODEL_SETTINGS if name in given})
        weighted = parse_rewards(given.get("reward", []))
        steer = SteerSpec.parse(_described(given) | {"weights": weights_of(weighted)}, "soft" in given)
        compared = [parse_reward(comparison.reward) for comparison in steer.comparisons]
        return cls(given, models, steer, {spec.name: spec for spec in compared + weighted})

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling options that were set, with the system message and the seed."""
        return {name: self.given[name] for name in OPTION_SETTINGS if name in self.given}

    @property
    def plain_options(self) -> dict[str, Any]:
        """The keywords of `Steerer.generate` that need no model."""
        return self.sampling | {"require": self.steer.requirements}

    @property
    def steering_models(self) -> list[str]:
        """The names of the models whose scores steer."""
        names = [spec.model for spec in self.rewards.values()]
        judge = self.models.judge_model or self.models.model
        return [*names, str(judge)] if self.steer.principles else names

    def check(self, more_requirements: bool = False) -> Method:
        """Check that the settings agree, and give their method. Rows or clients may bring `more_requirements`."""
        self.steer.check_names(self.rewards)
        for name in self.steer.weights:
            if self.rewards[name].alias is None:
                self.rewards[name].check_weight()
        CheckedOptions.parse(self.plain_options)
        return choose_method(
            self.steer.method, self.steer.has_rewards, self.steer.has_requirements or more_requirements
        )

    def find_rewards(self) -> Callable[[], Defaults]:
        """Check the models of the rewards and the judge. Calling the result loads them."""
        load_judge = self.models.find_judge()
        urls = self.models.reward_urls(self.rewards.values())
        principles = {name: spec.principle for name, spec in self.rewards.items() if spec.principle is not None}
        loaders = {
            name: self.models.find_reward(spec, urls.get(spec.model))
            for name, spec in self.rewards.items()
            if name not in principles
        }

        def load() -> Defaults:
            rewards = {name: load_reward() for name, load_reward in loaders.items()}
            judge = load_judge()
            rewards |= {name: Judge(principle, model=judge, name=name) for name, principle in principles.items()}
            return self.sharing(Defaults(rewards=rewards, judge=judge))

        return load

    def load_rewards(self) -> Defaults:
        """Load the rewards and the judge."""
        return self.find_rewards()()

    def sharing(self, loaded: Defaults) -> Defaults:
        """These settings, with the rewards and the judge that were loaded for others."""
        defaults = Defaults(self.steer, loaded.rewards, self.sampling, loaded.judge)
        CheckedOptions.parse(defaults.options() | {"method": None})  # Only now are the thresholds' bounds known.
        return defaults


def _described(given: Mapping[str, Any]) -> dict[str, Any]:
    """The flat settings under the keys of a `steer` table."""
    described = {key: given[key] for key in STEER_SETTINGS if key in given}
    described |= {key: ",".join(given[key]) for key in keys_in_form(Form.PHRASES) if key in given}
    if "method" in given:
        described["method"] = parse_method(given["method"])
    return described | {"principles": given.get("principle")}
