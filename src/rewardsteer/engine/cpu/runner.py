"""Builds the quickest runner that works on this processor, giving up one kind of kernel at a time."""

import logging
from collections.abc import Callable
from functools import partial

from transformers import PreTrainedModel

from rewardsteer.engine.cpu.packing import main_products, pack
from rewardsteer.engine.cpu.products import has_kernels
from rewardsteer.engine.cpu.trimming import trim
from rewardsteer.engine.eager.runner import EagerRunner
from rewardsteer.engine.model import PooledModel, UnsupportedError
from rewardsteer.engine.proof import prove
from rewardsteer.engine.scheduler import ModelRunner

log = logging.getLogger("rewardsteer")


def cpu_runner(model: PreTrainedModel, copy: Callable[[], PooledModel]) -> ModelRunner:
    """A proven runner over one of `copy`'s copies of `model`. Raises `UnsupportedError` if there is none."""
    rungs = [(True, True), (True, False), (False, True)] if has_kernels() else []
    failures = []
    for native_attention, fused in [*rungs, (False, False)]:
        try:
            runner = prove(model, partial(_runner, copy, native_attention, fused))
        except UnsupportedError as reason:
            failures.append(str(reason))
            continue
        if failures:
            log.warning("This model runs on a slower path (%s), because on the quickest %s.", runner.path, failures[0])
        return runner
    raise UnsupportedError(failures[-1])


def _runner(copy: Callable[[], PooledModel], native_attention: bool, fused: bool) -> EagerRunner:
    model = copy()
    pack(model.model)
    parts = [main_products(model.model)]
    if fused:
        from rewardsteer.engine.cpu.fusing import fuse

        fuse(model.model)
        parts.append("fused layers")
    trim(model.model)
    if native_attention:
        from rewardsteer.engine.cpu.attention import NativeAttention
        from rewardsteer.engine.cpu.vectors import fits

        if all(fits(layer.cells.dtype, layer.cells.shape[-1]) for layer in model.pool.layers):
            return EagerRunner(model, NativeAttention, ", ".join([*parts, "attention kernel"]))
    return EagerRunner(model, path=", ".join([*parts, "torch attention"]))
