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
from rewardsteer.engine.cpu.packing import main_products, products_of
from rewardsteer.engine.model import UnsupportedError
from rewardsteer.engine.runner_selection import proven_runner
from rewardsteer.engine.scheduler import Scheduler

log = logging.getLogger("rewardsteer")
Worker = Scheduler | StockWorker

MOSTLY = 0.9


def policy_worker(checkpoint: PolicyCheckpoint) -> Worker:
    """What runs a language model's sequences."""
    model = _load(checkpoint)
    scheduler = _scheduler(checkpoint, model, False)
    return scheduler or _with_path(StockGenerator(checkpoint.engine, model, checkpoint.context))


def classifier_worker(checkpoint: RewardCheckpoint) -> tuple[Worker, Reach]:
    """What runs a classifier's sequences, and how the classifier reads them."""
    model = _load(checkpoint)
    reach = checkpoint.reach(model)
    scheduler = _scheduler(checkpoint, model, True) if reach.causal else None
    return scheduler or _with_path(StockClassifier(checkpoint.engine, model, reach.limit)), reach


def _load(checkpoint: Checkpoint) -> PreTrainedModel:
    model = checkpoint.load_packed()
    if checkpoint.quantize:
        counts = products_of(model)
        share = sum(count for name, count in counts.items() if name.startswith("int")) / counts.total()
        if share < MOSTLY:
            reason = "the rest are not in plain linear layers with a multiple of 32 inputs"
            log.warning("Only %.0f%% of the weights of %s are quantised: %s.", 100 * share, checkpoint.name, reason)
    return model


def _scheduler(checkpoint: Checkpoint, model: PreTrainedModel, classifier: bool) -> Scheduler | None:
    try:
        return Scheduler(checkpoint.engine, proven_runner(model, classifier))
    except UnsupportedError as reason:  # A record that held the error would hold the model.
        log.warning("%s runs on the slower stock backend, because %s.", checkpoint.name, str(reason))
        return None


def _with_path(worker: StockWorker) -> StockWorker:
    if worker.model.device.type == "cpu":
        worker.path = f"{main_products(worker.model)}, {worker.path}"
    return worker
