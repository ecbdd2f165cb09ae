"""Scores responses as a configuration says. The policy loads only if a reward asks it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rewardsteer.backends.base import Policy
from rewardsteer.config.run_config import RunConfig
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.result import Score
from rewardsteer.errors import InputError
from rewardsteer.request.options import CheckedOptions
from rewardsteer.request.scoring import score_responses


@dataclass(frozen=True)
class Scorer:
    """Loaded rewards and requirements. With `high_is_bad`, a long text gets the score of its highest window."""

    options: CheckedOptions
    policy: Policy | None
    high_is_bad: bool

    @classmethod
    def check(cls, config: RunConfig) -> Callable[[], "Scorer"]:
        """Check the settings. Calling the result finds and loads the models."""
        steer = config.steer
        if not (steer.has_rewards or steer.has_requirements):
            raise InputError("There is nothing to score with: pass --reward, --principle or a requirement.")
        specs = [config.rewards[name] for name in steer.weights]
        # A lone label is being measured, not maximised, so it needs no weight.
        is_lone_label = len(specs) == 1 and specs[0].lacks_weight and not steer.principles
        (replace(config, steer=replace(steer, weights={})) if is_lone_label else config).check()

        def load() -> Scorer:
            load_policy = config.models.find_policy() if config.asks_policy else None
            options = CheckedOptions.parse(config.load_rewards().options())
            return cls(options, load_policy().backend if load_policy else None, is_lone_label)

        return load

    async def score(self, conversation: Conversation, responses: Sequence[str]) -> list[Score]:
        """A score for each response."""
        options = self.options
        return await score_responses(
            conversation, responses, options.reward, options.requirements, self.policy, self.high_is_bad
        )
