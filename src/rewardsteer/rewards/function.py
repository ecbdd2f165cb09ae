"""A Python function as a reward."""

from rewardsteer.rewards.base import Function

__all__ = ["Function"]
