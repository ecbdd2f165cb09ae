"""Runs a step eagerly, with attention in plain torch."""

import torch
from torch import Tensor

from rewardsteer.engine.attention import GatherAttention
from rewardsteer.engine.model import PooledModel
from rewardsteer.engine.step import Step


class EagerRunner:
    max_tokens = 512
    max_rows = 256

    def __init__(self, model: PooledModel) -> None:
        self.model, self.pool = model, model.pool

    def run(self, step: Step) -> Tensor:
        device = self.model.device
        columns = (step.tokens, step.positions, step.outputs or [0])
        tokens, positions, outputs = (torch.tensor(column, device=device) for column in columns)
        return self.model.forward(tokens, positions, outputs, GatherAttention(step, device))[: len(step.outputs)]
