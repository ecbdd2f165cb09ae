"""Averages over a sample of prompts, with 95% confidence intervals."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Z = 1.959964
RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value measured on `size` items, and the ends of its 95% interval."""

    value: float
    low: float | None
    high: float | None
    size: int

    def scaled(self, factor: float) -> "Estimate":
        """The same in other units."""
        low, high = (None if end is None else end * factor for end in (self.low, self.high))
        return Estimate(self.value * factor, low, high, self.size)

    def show(self, digits: int) -> str:
        """The value, with its interval in brackets."""
        interval = "" if self.low is None else f" ({self.low:z.{digits}f} to {self.high:z.{digits}f})"
        return f"{self.value:z.{digits}f}{interval}"


def share(outcomes: Sequence[float]) -> Estimate:
    """The mean of outcomes from 0 to 1, with Wilson's interval, which stays honest when all of them are alike."""
    count = len(outcomes)
    rate = sum(outcomes) / count
    centre = rate + Z**2 / (2 * count)
    scale = 1 + Z**2 / count
    margin = Z * math.sqrt(rate * (1 - rate) / count + Z**2 / (4 * count**2))
    return Estimate(rate, max(0.0, (centre - margin) / scale), min(1.0, (centre + margin) / scale), count)


def bootstrap(values: Sequence[float], median: bool = False, weights: Sequence[float] | None = None) -> Estimate:
    """The mean or the median, with a seeded percentile interval."""
    import numpy as np

    sample = np.array(values, float)
    weighing = np.array(weights or [1] * len(values), float)

    def measure(chosen: Any) -> float:
        return float(
            np.median(sample[chosen]) if median else sample[chosen] @ weighing[chosen] / weighing[chosen].sum()
        )

    count = len(sample)
    random = np.random.default_rng(0)
    if count < 2:
        return Estimate(float(sample[0]), None, None, 1)
    low, high = np.quantile([measure(random.integers(count, size=count)) for _ in range(RESAMPLES)], [0.025, 0.975])
    return Estimate(measure(slice(None)), float(low), float(high), count)
