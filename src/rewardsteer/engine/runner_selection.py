"""Finds the quickest way to run a model that gives the stock model's own answers, by trying it."""

import importlib.util
import logging

import torch
from transformers import PreTrainedModel

from rewardsteer.engine.cpu.runner import cpu_runner
from rewardsteer.engine.eager.runner import EagerRunner
from rewardsteer.engine.model import PooledModel, UnsupportedError, private_copy
from rewardsteer.engine.proof import prove
from rewardsteer.engine.scheduler import ModelRunner

log = logging.getLogger("rewardsteer")


def proven_runner(model: PreTrainedModel, classifier: bool) -> ModelRunner:
    """A runner over a copy of `model`. Raises `UnsupportedError` if the pool cannot serve it."""
    head = getattr(model, "score", None) if classifier else None
    if classifier and (type(head) is not torch.nn.Linear or head.bias is not None):
        raise UnsupportedError("it is not a causal classifier with a linear head")
    score = None if head is None else head.weight

    def copy() -> PooledModel:
        return PooledModel(private_copy(model), score)

    if _can_use_graphs(model.device):
        from rewardsteer.engine.cuda.graphs import GraphRunner

        try:
            return prove(model, lambda: GraphRunner(copy()))
        except UnsupportedError as reason:
            runner = prove(model, lambda: EagerRunner(copy()))
            log.warning("This model runs without CUDA graphs, because with them %s.", reason)
            return runner
    if model.device.type == "cpu":
        return cpu_runner(model, copy)
    return prove(model, lambda: EagerRunner(copy()))


def _can_use_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None
