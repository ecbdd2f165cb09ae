"""The method of a request that names none."""

from rewardsteer.methods.adaptive import Adaptive
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import BestOfN
from rewardsteer.methods.sample import Sample


def default_method(has_reward: bool, has_requirements: bool) -> Method:
    """The default method, which depends on nothing that needs a loaded model."""
    if has_requirements:
        return Adaptive()
    return BestOfN() if has_reward else Sample()
