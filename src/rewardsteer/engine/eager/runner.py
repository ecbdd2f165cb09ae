"""Runs a step eagerly."""

from collections.abc import Callable

import torch
from torch import Tensor

from rewardsteer.engine.cpu.packing import row_padding
from rewardsteer.engine.eager.attention import GatherAttention
from rewardsteer.engine.model import Attention, PooledModel
from rewardsteer.engine.step import Step, TokenRun


class EagerRunner:
    max_tokens = 512
    max_rows = 256

    def __init__(
        self, model: PooledModel, attention: Callable[[list[TokenRun], Tensor], Attention] = GatherAttention
    ) -> None:
        self._attention, self._padded = attention, row_padding(model.device, model.model.dtype)
        self.model, self.pool = model, model.pool

    def run(self, step: Step) -> Tensor:
        device = self.model.device
        columns = (step.tokens, step.positions, step.writes, step.outputs or [0])
        padded = (column + [0] * (self._padded(len(column)) - len(column)) for column in columns)
        tokens, positions, writes, outputs = (torch.tensor(column, device=device) for column in padded)
        attention = self._attention(step.runs, writes)
        return self.model.forward(tokens, positions, outputs, attention)[: len(step.outputs)]
