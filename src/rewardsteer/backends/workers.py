"""Loads a model onto the pool where that is proven to serve it, and onto stock transformers otherwise.

Call these on the engine's thread.
"""

import logging

from transformers import PreTrainedModel

from rewardsteer.backends.base import Reach
from rewardsteer.backends.checkpoint import Checkpoint, PolicyCheckpoint, RewardCheckpoint
from rewardsteer.backends.stock.classifier import StockClassifier
from rewardsteer.backends.stock.generator import StockGenerator
from rewardsteer.backends.stock.worker import StockWorker
from rewardsteer.engine.model import UnsupportedError
from rewardsteer.engine.runner_selection import proven_runner
from rewardsteer.engine.scheduler import Scheduler

log = logging.getLogger("rewardsteer")
Worker = Scheduler | StockWorker


def policy_worker(checkpoint: PolicyCheckpoint) -> Worker:
    model = checkpoint.load()
    return _scheduler(checkpoint, model, False) or StockGenerator(checkpoint.engine, model, checkpoint.context)


def classifier_worker(checkpoint: RewardCheckpoint) -> tuple[Worker, Reach]:
    model = checkpoint.load()
    reach = checkpoint.reach(model)
    scheduler = _scheduler(checkpoint, model, True) if reach.causal else None
    return scheduler or StockClassifier(checkpoint.engine, model, reach.limit), reach


def _scheduler(checkpoint: Checkpoint, model: PreTrainedModel, classifier: bool) -> Scheduler | None:
    try:
        return Scheduler(checkpoint.engine, proven_runner(model, classifier))
    except UnsupportedError as reason:
        log.warning("%s runs on the slower stock backend, because %s.", checkpoint.name, reason)
        return None
