"""One request: a prompt with its checked options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from rewardsteer.core.conversation import Conversation, Prompt
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.methods.base import Method
from rewardsteer.request.options import CheckedOptions, random_seed
from rewardsteer.rewards.base import WeightedSum
from rewardsteer.rewards.requirements.requirement_set import Requirements


@dataclass(frozen=True)
class Request:
    """All that one search needs to know. `columns` are what a reward may ask for by name, such as a row's cells."""

    conversation: Conversation
    method: Method
    reward: WeightedSum | None
    requirements: Requirements
    sampling: SamplingParams
    seed: int
    columns: Mapping[str, Any] = field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: int = 0

    @classmethod
    def parse(cls, prompt: Prompt, options: Mapping[str, Any]) -> Self:
        """Check a prompt and the keywords of `Steerer.generate`."""
        checked = CheckedOptions.parse(options)
        conversation = Conversation.parse(prompt, checked.system, checked.tool_use)
        requirements = checked.requirements
        if conversation.prefill:  # It may break them already.
            requirements = Requirements(requirements.items, conversation.prefill)
        seed = random_seed() if checked.seed is None else checked.seed
        return cls(
            conversation=conversation,
            method=checked.method,
            reward=checked.reward,
            requirements=requirements,
            sampling=checked.sampling,
            seed=seed,
            columns=checked.columns,
            logprobs=checked.logprobs,
            top_logprobs=checked.top_logprobs,
        )
