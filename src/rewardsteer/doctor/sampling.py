"""Checks the sampler on a device against the CPU's, and its ranking against a plain sort."""

from dataclasses import replace

import torch
from torch import Tensor

from rewardsteer.core.decoding import Decoding
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.engine.sampler import choose
from rewardsteer.engine.sequence import Sequence
from rewardsteer.errors import ModelError

ROWS = 16
VOCABULARY = 50257
TOP = 10
RULES = {
    "greedy choice": Decoding(1),
    "top-k": Decoding(1, temperature=0.7, top_k=40),
    "top-p": Decoding(1, temperature=1.0, top_p=0.9),
    "the whole vocabulary": Decoding(1, temperature=1.0),
}


def check_sampler(device: torch.device) -> str:
    """Raise `ModelError` unless a seed gives the CPU's tokens, and the likeliest tokens come in order."""
    logits = (3 * torch.randn(ROWS, VOCABULARY, generator=torch.Generator().manual_seed(0))).round(decimals=1)  # ties
    ranked = logits.argsort(dim=1, descending=True, stable=True)[:, :TOP].tolist()
    for name, rule in RULES.items():
        tokens, likeliest = _sample(logits.to(device), rule)
        if likeliest != ranked:
            raise ModelError(f"With {name}, the likeliest tokens differ from a plain sort's.")
        if tokens != _sample(logits, rule)[0]:
            raise ModelError(f"With {name}, a seed gives other tokens than on the CPU.")
    return f"ranks as a sort does, and equals the CPU's with {', '.join(RULES)}"


def _sample(logits: Tensor, rule: Decoding) -> tuple[list[int], list[list[int]]]:
    sequences = [Sequence([0], CacheLease(), Usage(), replace(rule, key=row, report_top=TOP)) for row in range(ROWS)]
    return choose(logits, sequences), [list(sequence.logprobs[0].top) for sequence in sequences]
