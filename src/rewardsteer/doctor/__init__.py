"""Checks and times this machine's fast paths, with random weights and no network.

It needs only torch, transformers and, on a GPU, Triton.
"""

from rewardsteer.doctor.examination import Finding, examine

__all__ = ["Finding", "examine"]
