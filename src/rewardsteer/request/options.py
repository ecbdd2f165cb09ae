"""The options of a request, checked without a prompt. Every interface checks and defaults them here."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict

from rewardsteer.core.conversation import check_text
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.settings import Help, Setting, listed, settings_in
from rewardsteer.core.tools import ToolUse
from rewardsteer.errors import InputError, check_integer
from rewardsteer.methods.base import Method
from rewardsteer.methods.default import default_method
from rewardsteer.methods.registry import MethodLike, as_method
from rewardsteer.request.tool_options import parse_tool_use
from rewardsteer.rewards.base import RewardLike, WeightedSum, as_reward
from rewardsteer.rewards.requirements.requirement_set import Requirements
from rewardsteer.rewards.requirements.threshold import RequirementLike, as_requirement

MAX_SEED = 2**64 - 1
MAX_TOP_LOGPROBS = 20

SAMPLING_SETTINGS = settings_in(SamplingParams)
OPTION_SETTINGS = {
    "system": Setting(str, Help("TEXT", "a system message")),
    **SAMPLING_SETTINGS,
    "seed": Setting(int, Help("N", "default: random, and reported")),
    "logprobs": Setting(bool, Help("", "report the log-probability of each token of the answer"), default=False),
    "top_logprobs": Setting(int, Help("N", "report the N likeliest tokens at each position too")),
}
TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")
OPTION_NAMES = ("method", "reward", "require", "columns", *TOOL_OPTIONS, *OPTION_SETTINGS)


class Options(TypedDict, total=False):
    """The keywords of `Steerer.generate`, for type checkers. None always means the default."""

    method: MethodLike | None
    reward: RewardLike | None
    require: RequirementLike | Sequence[RequirementLike] | None
    columns: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    system: str | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    stop: str | Sequence[str] | None
    thinking: bool | None
    thinking_budget: int | None
    chat_template_kwargs: dict[str, Any] | None
    seed: int | None
    logprobs: bool | None
    top_logprobs: int | None


@dataclass(frozen=True)
class CheckedOptions:
    """Options that agree with each other, with their defaults filled in. Only the seed is still to be drawn."""

    method: Method
    reward: WeightedSum | None
    requirements: Requirements
    sampling: SamplingParams
    system: str | None
    seed: int | None
    columns: Mapping[str, Any]
    logprobs: bool
    top_logprobs: int
    tool_use: ToolUse

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Check the keywords of `Steerer.generate`."""
        if unknown := [key for key in options if key not in OPTION_NAMES]:
            raise InputError(f"Unknown option {unknown[0]!r}: choose from {', '.join(OPTION_NAMES)}.")
        given = {key: value for key, value in options.items() if value is not None}
        reward = WeightedSum(as_reward(given["reward"]).terms) if "reward" in given else None
        requirements = Requirements([as_requirement(each) for each in listed(given.get("require", ()))])
        method = choose_method(given.get("method"), reward is not None, bool(requirements))
        check_text("system", given.get("system", ""))
        check_integer("seed", given.get("seed", 0), 0, MAX_SEED)
        if not isinstance(columns := given.get("columns", {}), Mapping):
            raise InputError('columns must map names to values, as in {"answer": 42}.')
        logprobs = OPTION_SETTINGS["logprobs"].read("logprobs", given.get("logprobs", False))
        check_integer("top_logprobs", top_logprobs := given.get("top_logprobs", 0), 0, MAX_TOP_LOGPROBS)
        return cls(
            method=method,
            reward=reward,
            requirements=requirements,
            sampling=_sampling(given, method),
            system=given.get("system"),
            seed=given.get("seed"),
            columns=columns,
            logprobs=logprobs or top_logprobs > 0,
            top_logprobs=top_logprobs,
            tool_use=parse_tool_use(*map(given.get, TOOL_OPTIONS)),
        )


def choose_method(given: MethodLike | None, has_reward: bool, has_requirements: bool) -> Method:
    """The given method, provided that it has something to steer by, or else the default one."""
    method = default_method(has_reward, has_requirements) if given is None else as_method(given)
    if method.needs_reward and not (has_reward or has_requirements):
        name = method.describe()["name"]
        raise InputError(f"{name} needs a reward or a requirement: pass reward=, or --reward on the command line.")
    return method


def random_seed() -> int:
    """A seed for a request that gives none, short enough to type again."""
    return secrets.randbits(31)


def nth_seed(first: int, index: int) -> int:
    """The seed of one of several answers, counted from the first one's."""
    return (first + index) % (MAX_SEED + 1)


def _sampling(given: Mapping[str, Any], method: Method) -> SamplingParams:
    settings: dict[str, Any] = {"temperature": method.default_temperature}
    for name, setting in SAMPLING_SETTINGS.items():
        if name in given:
            settings[name] = tuple(listed(given[name])) if setting.many else given[name]
    return SamplingParams(**settings)
