"""Scores responses as a configuration says. The policy loads only if a reward asks it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rewardsteer.backends.base import Policy
from rewardsteer.config.defaults import Defaults
from rewardsteer.config.run_config import RunConfig
from rewardsteer.core.result import Score
from rewardsteer.errors import InputError
from rewardsteer.request.request import Request
from rewardsteer.request.scoring import score_responses


@dataclass(frozen=True)
class Scorer:
    """Loaded rewards and requirements. With `high_is_bad`, a long text gets the score of its highest window."""

    defaults: Defaults
    policy: Policy | None
    high_is_bad: bool

    @classmethod
    def check(cls, config: RunConfig, more_requirements: bool = False) -> Callable[[], "Scorer"]:
        """Check the settings, to which rows may bring `more_requirements`. Calling the result loads the models."""
        steer = config.steer
        if not (steer.has_rewards or steer.has_requirements or more_requirements):
            raise InputError("There is nothing to score with: pass --reward, --principle or a requirement.")
        specs = [config.rewards[name] for name in steer.weights]
        # A lone label is being measured, not maximised, so it needs no weight.
        is_lone_label = len(specs) == 1 and specs[0].lacks_weight and not steer.principles
        (replace(config, steer=replace(steer, weights={})) if is_lone_label else config).check(more_requirements)

        def load() -> Scorer:
            load_policy = config.models.find_policy() if config.asks_policy else None
            return cls(config.load_rewards(), load_policy().backend if load_policy else None, is_lone_label)

        return load

    async def score(self, request: Request, responses: Sequence[str]) -> list[Score]:
        """A score for each response. The request's options come from `defaults`."""
        judged = (request.conversation, responses, request.reward, request.requirements)
        return await score_responses(*judged, self.policy, self.high_is_bad, request.columns)
