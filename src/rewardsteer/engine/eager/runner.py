"""Runs a step eagerly."""

from collections.abc import Callable

import torch
from torch import Tensor

from rewardsteer.engine.cpu.products import row_padding
from rewardsteer.engine.eager.attention import GatherAttention
from rewardsteer.engine.model import Attention, PooledModel
from rewardsteer.engine.step import Step, TokenRun


class EagerRunner:
    """Calls the model's layers one by one, with the given kind of attention."""

    max_tokens = 512
    max_rows = 256

    def __init__(
        self,
        model: PooledModel,
        attention: Callable[[list[TokenRun], Tensor], Attention] = GatherAttention,
        path: str = "torch",
    ) -> None:
        self.model = model
        self.pool = model.pool
        self.path = path
        self._attention = attention
        self._padded = row_padding(model.device, model.model.dtype)

    def run(self, step: Step) -> Tensor:
        """Write the step's keys and values, and return the logits of its outputs."""
        device = self.model.device
        columns = (step.tokens, step.positions, step.writes, step.outputs or [0])
        padded = (column + [0] * (self._padded(len(column)) - len(column)) for column in columns)
        tokens, positions, writes, outputs = (torch.tensor(column, device=device) for column in padded)
        attention = self._attention(step.runs, writes)
        with self.pool.stepping(step):
            return self.model.forward(tokens, positions, outputs, attention)[: len(step.outputs)]
