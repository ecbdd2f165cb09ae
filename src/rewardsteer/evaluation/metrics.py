"""One measure of a run, item by item."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rewardsteer.core.estimates import Estimate, bootstrap, share


@dataclass(frozen=True)
class Metric:
    """A value for each item, and how to sum them up. A missing one is None: left out, and never counted as zero."""

    values: Sequence[float | None]
    kind: Literal["mean", "median", "rate", "count", "whole"] = "mean"  # "whole" has one value for the whole run
    digits: int = 2
    weights: Sequence[float] | None = None
    compared: bool = True  # with the first run's
    detail: bool = False  # It goes in a table of its own.

    def estimate(self) -> Estimate | None:
        """The summary and its 95% interval, or None without values."""
        present = [at for at, value in enumerate(self.values) if value is not None]
        values = [float(self.values[at] or 0) for at in present]
        if not values:
            return None
        if self.kind in ("count", "whole"):
            return Estimate(sum(values), None, None, len(values))
        if self.kind == "rate":
            return share(values).scaled(100)
        return bootstrap(values, self.kind == "median", self.weights and [self.weights[at] for at in present])

    def gain_over(self, other: "Metric") -> Estimate | None:
        """The mean difference from `other`, paired by item, which takes out how much the items differ."""
        if not self.compared or self.kind not in ("mean", "rate") or len(self.values) != len(other.values):
            return None
        pairs = zip(self.values, other.values, strict=True)
        gains = [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
        return bootstrap(gains).scaled(100 if self.kind == "rate" else 1) if gains else None


def rate(values: Sequence[float | None]) -> Metric:
    """The percentage of items whose value is true."""
    return Metric(values, "rate", 0)


def count(values: Sequence[float]) -> Metric:
    """The sum of the values."""
    return Metric(values, "count", 0)
