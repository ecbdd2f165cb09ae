"""Puts rewards on one scale, so that their weights mean something."""

import math
import statistics
from collections.abc import Sequence

from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, Reward, WeightedSum

# Samples rarely show what a guard is there for. Without this floor, its noise would outweigh everything else.
LEAST_SPREAD_OF_RANGE = 0.05


class Calibrated(Reward):
    """A reward in standard deviations from its mean."""

    def __init__(self, reward: Reward, mean: float, spread: float) -> None:
        self.reward = reward
        self.mean = mean
        self.spread = spread
        self.name = reward.name
        self.needed_columns = reward.needed_columns
        self.bounds = (self._scale(reward.bounds[0]), self._scale(reward.bounds[1]))

    def check_request(self, context: Context) -> None:
        self.reward.check_request(context)

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        return [self._scale(score) for score in await self.reward.checked(responses, context)]

    def _scale(self, score: float) -> float:
        return (score - self.mean) / self.spread


def calibrate(reward: WeightedSum, samples: Sequence[Sequence[Sequence[float]]]) -> Reward:
    """`reward` with each term calibrated. `samples` has each term's score for each answer to each prompt."""
    terms = {
        _fit(term, [[parts[at] for parts in answers] for answers in samples]): weight
        for at, (term, weight) in enumerate(reward.terms.items())
    }
    return next(iter(terms)) if list(terms.values()) == [1] else WeightedSum(terms)


def _fit(reward: Reward, scores: list[list[float]]) -> Reward:
    """`reward` calibrated by its spread within prompts, since a search compares answers to one prompt."""
    span = reward.bounds[1] - reward.bounds[0]
    spread = math.sqrt(statistics.fmean(statistics.variance(own) for own in scores))
    spread = max(spread, LEAST_SPREAD_OF_RANGE * span if math.isfinite(span) else 0)
    if not spread:
        raise InputError(f"{reward.name} scored all sample answers alike: calibrate on other prompts, or more answers.")
    return Calibrated(reward, statistics.fmean(score for own in scores for score in own), spread)
