"""The log-probabilities of given tokens, read in one pass."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.core.tokens import Tokens
from rewardsteer.engine.sequence import Sequence

ROWS_AT_ONCE = 32  # Normalising copies these rows in float32.


@dataclass(eq=False, kw_only=True)
class GivenSequence(Sequence):
    """A sequence whose continuation is given. `values` gets the log-probability of each of the `given` tokens.

    `tokens` lacks the last of them, because nothing is read after it.
    """

    given: Tokens
    values: list[float] = field(default_factory=list)

    @classmethod
    def after(cls, prefix: Tokens, given: Tokens, lease: CacheLease, usage: Usage) -> Self:
        """The sequence that reads `given` after `prefix`. Neither may be empty."""
        return cls([*prefix, *given[:-1]], lease, usage, given=given)

    @property
    def unread(self) -> int:
        """How many values are still to come. They follow the last that many of `tokens`."""
        return len(self.given) - len(self.values)


def logprobs_of(logits: Tensor, rows: list[int], tokens: list[int]) -> list[float]:
    """The log-probability of each of `tokens` in its row of `logits`, which is [rows, vocabulary]."""
    totals = torch.cat([part.float().logsumexp(-1) for part in logits.split(ROWS_AT_ONCE)])
    row_ids, token_ids = torch.tensor([rows, tokens], device=logits.device)
    values: list[float] = (logits[row_ids, token_ids].float() - totals[row_ids]).tolist()
    return values
