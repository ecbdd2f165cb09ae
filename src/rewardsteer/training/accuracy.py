"""How often a reward agrees with held-out preferences."""

from rewardsteer.batch.scoring import score_all
from rewardsteer.core.estimates import Estimate, share
from rewardsteer.request.scoring import score_responses
from rewardsteer.rewards.base import Reward, WeightedSum
from rewardsteer.training.preferences import Preference


def accuracy(reward: Reward, preferences: list[Preference]) -> Estimate:
    """The share of pairs whose chosen answer scores higher. A tie counts as half."""
    total = WeightedSum(reward.terms)
    scored = score_all(score_responses(each.conversation, [each.chosen, each.rejected], total) for each in preferences)
    return share([_agreement(chosen.reward or 0, rejected.reward or 0) for chosen, rejected in scored])


def accuracy_of_length(preferences: list[Preference], longer: bool) -> Estimate:
    """The accuracy of always preferring the longer answer, or the shorter. In many sets, length alone says much."""
    sign = 1 if longer else -1
    return share([_agreement(sign * len(each.chosen), sign * len(each.rejected)) for each in preferences])


def _agreement(chosen: float, rejected: float) -> float:
    return 0.5 if chosen == rejected else float(chosen > rejected)
