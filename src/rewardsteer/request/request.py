"""One description of a request. Every interface builds it here, so all of them check and default alike."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

from rewardsteer.core.conversation import Conversation, Prompt
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.errors import InputError, check_integer
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import BestOfN
from rewardsteer.methods.deal.algorithm import DeAL
from rewardsteer.methods.registry import MethodLike, as_method
from rewardsteer.methods.sample import Sample
from rewardsteer.rewards.base import Context, Response, RewardLike, WeightedSum, as_reward
from rewardsteer.rewards.requirements.base import RequirementLike, as_requirement
from rewardsteer.rewards.requirements.requirement_set import Requirements

MAX_SEED = 2**64 - 1


class Options(TypedDict, total=False):
    """None always means the default."""

    method: MethodLike | None
    reward: RewardLike | None
    require: RequirementLike | Sequence[RequirementLike] | None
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
    seed: int | None


@dataclass(frozen=True)
class Request:
    conversation: Conversation
    method: Method
    reward: WeightedSum | None
    requirements: Requirements
    sampling: SamplingParams
    seed: int

    @classmethod
    def parse(cls, prompt: Prompt, options: Mapping[str, Any]) -> Self:
        if unknown := [key for key in options if key not in Options.__annotations__]:
            raise InputError(f"Unknown option {unknown[0]!r}: choose from {', '.join(Options.__annotations__)}.")
        given = {key: value for key, value in options.items() if value is not None}
        conversation = Conversation.parse(prompt, given.get("system"))
        reward = WeightedSum(as_reward(given["reward"]).terms) if "reward" in given else None
        requirements = Requirements(
            [as_requirement(each) for each in _listed(given.get("require", ()))], conversation.prefill
        )
        method = as_method(given["method"]) if "method" in given else _default_method(reward, requirements)
        if method.needs_reward and reward is None and not requirements:
            name = method.describe()["name"]
            raise InputError(f"{name} needs a reward or a requirement: pass reward=, or --reward on the command line.")
        seed = given.get("seed", random_seed())
        check_integer("seed", seed, 0, MAX_SEED)
        return cls(conversation, method, reward, requirements, _sampling(given, method), seed)

    async def explain(
        self, responses: Sequence[Response], context: Context
    ) -> Sequence[tuple[float | None, dict[str, float]]]:
        """Each response's reward and its parts, where there is a reward."""
        if self.reward is None:
            return [(None, {}) for _ in responses]
        return await self.reward.explain(responses, context)


def random_seed() -> int:
    return secrets.randbits(31)


def nth_seed(first: int, index: int) -> int:
    return (first + index) % (MAX_SEED + 1)


def _default_method(reward: WeightedSum | None, requirements: Requirements) -> Method:
    if reward and reward.is_preference:
        return BestOfN()
    return DeAL() if reward or requirements else Sample()


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple | set) else (value,)


def _sampling(given: Mapping[str, Any], method: Method) -> SamplingParams:
    settings = {field.name: given[field.name] for field in fields(SamplingParams) if field.name in given}
    settings["stop"] = _listed(settings.get("stop", ()))
    return SamplingParams(**{"temperature": method.default_temperature, **settings})
