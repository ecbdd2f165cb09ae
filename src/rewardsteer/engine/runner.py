"""Runs a step eagerly, with attention in plain torch."""

import torch
from torch import Tensor

from rewardsteer.engine.attention import GatherAttention
from rewardsteer.engine.model import PooledModel
from rewardsteer.engine.packing import usual_rows
from rewardsteer.engine.step import Step


class EagerRunner:
    max_tokens = 512
    max_rows = 256

    def __init__(self, model: PooledModel) -> None:
        self.model, self.pool = model, model.pool

    def run(self, step: Step) -> Tensor:
        device = self.model.device
        columns = (step.tokens, step.positions, step.writes, step.outputs or [0])
        padded = (column + [0] * (usual_rows(len(column)) - len(column)) for column in columns)
        tokens, positions, writes, outputs = (torch.tensor(column, device=device) for column in padded)
        attention = GatherAttention(step.runs, writes)
        return self.model.forward(tokens, positions, outputs, attention)[: len(step.outputs)]
