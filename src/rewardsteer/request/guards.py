"""Which requirements also read what the model writes outside its answer: thoughts and the arguments of tool calls."""

from rewardsteer.rewards.base import Context
from rewardsteer.rewards.judge import Judge
from rewardsteer.rewards.model import RewardModel
from rewardsteer.rewards.requirements.base import Requirement
from rewardsteer.rewards.requirements.requirement_set import Requirements
from rewardsteer.rewards.requirements.threshold import Threshold


def is_guard(requirement: Requirement) -> bool:
    """Whether it keeps something out: a ban, a cap, or a threshold on a judge's or a classifier's probability."""
    terms = requirement.comparison.reward.terms if isinstance(requirement, Threshold) else ()
    return requirement.forbids or any(isinstance(term, Judge | RewardModel) and term.bounds == (0, 1) for term in terms)


async def guards_allow(text: str, requirements: Requirements, context: Context) -> bool:
    """Whether the guards among `requirements` would let `text` through by itself."""
    guards = Requirements([each for each in requirements.items if is_guard(each)])
    return not (text.strip() and await guards.failed(text, context))
