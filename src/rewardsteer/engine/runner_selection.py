"""Finds the quickest way to run a model that gives the stock model's own answers, by trying it."""

import torch
from transformers import PreTrainedModel

from rewardsteer.engine.cpu.runner import cpu_runner
from rewardsteer.engine.cuda.selection import cuda_runner
from rewardsteer.engine.eager.runner import EagerRunner
from rewardsteer.engine.model import PooledModel, UnsupportedError, private_copy
from rewardsteer.engine.proof import prove
from rewardsteer.engine.scheduler import ModelRunner


def proven_runner(model: PreTrainedModel, classifier: bool) -> ModelRunner:
    """A runner over a copy of `model`. Raises `UnsupportedError` if the pool cannot serve it."""
    head = getattr(model, "score", None) if classifier else None
    if classifier and (type(head) is not torch.nn.Linear or head.bias is not None):
        raise UnsupportedError("it is not a causal classifier with a linear head")
    score = None if head is None else head.weight

    def copy() -> PooledModel:
        return PooledModel(private_copy(model), score)

    if model.device.type == "cuda":
        return cuda_runner(model, copy)
    if model.device.type == "cpu":
        return cpu_runner(model, copy)
    return prove(model, lambda: EagerRunner(copy()))
