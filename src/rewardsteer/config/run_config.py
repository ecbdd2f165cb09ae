"""The one configuration of a run: its models, its rewards and its options, checked without a prompt or any weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from rewardsteer.config.defaults import Defaults
from rewardsteer.config.documents import with_documents
from rewardsteer.config.models import MODEL_SETTINGS, ModelSettings
from rewardsteer.config.requirement_kinds import REQUIREMENT_KINDS, Form, keys_in_form
from rewardsteer.config.reward_spec import RewardSpec, parse_reward, parse_rewards, weights_of
from rewardsteer.config.steer_spec import STEER_SETTINGS, SteerSpec
from rewardsteer.config.user_code import with_user_code
from rewardsteer.core.settings import Help, Setting, read_settings
from rewardsteer.errors import InputError
from rewardsteer.methods.base import Method
from rewardsteer.request.options import OPTION_SETTINGS, CheckedOptions, choose_method
from rewardsteer.rewards.judge import POLICY

STEERING_SETTINGS = {
    "method": STEER_SETTINGS["method"],
    "reward": Setting(
        object,
        Help("ID[:LABEL][=WEIGHT]", "a model, its label, grounded, likelihood or module:Name; repeat it for a sum"),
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
        given = read_settings(with_documents(settings), RUN_SETTINGS, where)
        if "base_url" in given and "model" not in given:
            raise InputError(
                "--base-url needs --model: the hub id or folder of what the server runs, or a chat API's name."
            )
        models = ModelSettings(**{name: given[name] for name in MODEL_SETTINGS if name in given})
        weighted = parse_rewards(given.get("reward", []))
        steer = SteerSpec.parse(_described(given) | {"weights": weights_of(weighted)}, "soft" in given)
        compared = [parse_reward(comparison.reward) for comparison in steer.comparisons]
        return cls(given, models, steer, {spec.name: spec for spec in compared + weighted})

    def on_top_of(self, steer: Mapping[str, Any], named: Mapping[str, RewardSpec]) -> Self:
        """These settings, added to the [steer] table and the named rewards of a config file."""
        below = SteerSpec.parse(with_user_code(with_documents(steer)))
        return replace(self, steer=self.steer.added_to(below), rewards={**self.rewards, **named})

    @property
    def sampling(self) -> dict[str, Any]:
        """The values of the `OPTION_SETTINGS` that were set."""
        return {name: self.given[name] for name in OPTION_SETTINGS if name in self.given}

    @property
    def plain_options(self) -> dict[str, Any]:
        """The keywords of `Steerer.generate` that need no model."""
        return self.sampling | {"require": self.steer.requirements}

    @property
    def steering_models(self) -> list[str]:
        """The names of the models whose scores steer."""
        names = [spec.model for spec in self.rewards.values()]
        return [*names, self.models.judge_name] if self._has_judge else names

    @property
    def asks_policy(self) -> bool:
        """Whether a reward needs the policy in order to score."""
        has_likelihood = any(spec.kind == "likelihood" and spec.model == POLICY for spec in self.rewards.values())
        return has_likelihood or (self._has_judge and self.models.judge_model == POLICY)

    @property
    def _has_judge(self) -> bool:
        is_judged = any(spec.kind in ("principle", "grounded") for spec in self.rewards.values())
        return is_judged or bool(self.steer.principles)

    def check(self, more_requirements: bool = False) -> Method:
        """Check that the settings agree, and give their method. Rows or clients may bring `more_requirements`."""
        self.steer.check_names(self.rewards)
        for name in self.steer.weights:
            if self.rewards[name].lacks_weight:  # Nobody should maximise toxicity by omission.
                raise InputError(f"A label needs its weight: write {name}=-5 to avoid it, or {name}=1 to seek it.")
        CheckedOptions.parse(self.plain_options)
        return choose_method(
            self.steer.method, self.steer.has_rewards, self.steer.has_requirements or more_requirements
        )

    def find_rewards(self) -> Callable[[], Defaults]:
        """Check the models of the rewards and the judge. Calling the result loads them."""
        load_judge = cache(self.models.find_judge(self._has_judge))
        urls = self.models.reward_urls(self.rewards.values())
        loaders = {
            name: self.models.find_reward(spec, urls.get(spec.model), load_judge) for name, spec in self.rewards.items()
        }
        return lambda: self.sharing(
            Defaults(rewards={name: load() for name, load in loaders.items()}, judge=load_judge())
        )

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
    return with_user_code(described) | {"principles": given.get("principle")}
