"""The method of a request that names none."""

from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import BestOfN
from rewardsteer.methods.deal.algorithm import DeAL
from rewardsteer.methods.sample import Sample


def default_method(has_reward: bool, has_requirements: bool) -> Method:
    """The default depends on nothing that needs a loaded model."""
    if has_reward:
        return BestOfN()
    return DeAL() if has_requirements else Sample()
