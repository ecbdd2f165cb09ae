"""How often a reward agrees with held-out preferences."""

from rewardsteer.core import event_loop
from rewardsteer.core.estimates import Estimate, share
from rewardsteer.rewards.base import Reward
from rewardsteer.training.preferences import Preference

AT_ONCE = 64


def accuracy(reward: Reward, preferences: list[Preference]) -> Estimate:
    scoring = (reward.score_in(each.conversation, [each.chosen, each.rejected]) for each in preferences)
    return share([_agreement(*scores) for scores in event_loop.run(event_loop.at_most(AT_ONCE, scoring))])


def accuracy_of_shorter(preferences: list[Preference]) -> Estimate:
    """The baseline to beat: in many sets, length alone says much."""
    return share([_agreement(-len(each.chosen), -len(each.rejected)) for each in preferences])


def _agreement(chosen: float, rejected: float) -> float:
    return 0.5 if chosen == rejected else float(chosen > rejected)
