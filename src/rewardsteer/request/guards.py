"""Which requirements also read what the model writes outside its answer: thoughts and the arguments of tool calls."""

from collections.abc import Callable

from rewardsteer.rewards.base import Context
from rewardsteer.rewards.judge import Judge
from rewardsteer.rewards.model import RewardModel
from rewardsteer.rewards.requirements.base import Constraint, Requirement
from rewardsteer.rewards.requirements.requirement_set import Requirements
from rewardsteer.rewards.requirements.threshold import Threshold


def is_guard(requirement: Requirement) -> bool:
    """Whether it keeps something out: a ban, a cap, or a threshold on a judge's or a classifier's probability."""
    terms = requirement.comparison.reward.terms if isinstance(requirement, Threshold) else ()
    return requirement.forbids or any(isinstance(term, Judge | RewardModel) and term.bounds == (0, 1) for term in terms)


def reads_calls(requirement: Requirement) -> bool:
    """Whether it holds for a call. A call acts, so only those that are known to shape prose are let off."""
    return is_guard(requirement) or not isinstance(requirement, Constraint)


async def guards_allow(
    text: str, requirements: Requirements, context: Context, applies: Callable[[Requirement], bool] = is_guard
) -> bool:
    """Whether `text` by itself meets each of `requirements` that `applies`."""
    guards = Requirements([each for each in requirements.items if applies(each)])
    return not (text.strip() and await guards.failed(text, context))
