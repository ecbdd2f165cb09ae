"""Random steps, and one dense softmax to check any attention against."""

import torch

from rewardsteer.doctor.attention import Case, error_of, random_step

__all__ = ["DEVICE", "check", "random_step"]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def check(attention, step, slots, shape, window, softcap, padded=None, dtype=torch.float32, device=DEVICE, sinks=False):
    case = Case(step, slots, shape, window, softcap, sinks)
    error = error_of(attention, padded or len(step.tokens), case, torch.device(device), dtype)
    assert error <= (1e-4 if dtype == torch.float32 else 5e-3)
