"""Builds the quickest runner that this processor allows."""

from rewardsteer.engine.cpu.packing import can_pack, has_kernels, pack
from rewardsteer.engine.cpu.trimming import trim
from rewardsteer.engine.eager.runner import EagerRunner
from rewardsteer.engine.model import PooledModel


def cpu_runner(model: PooledModel) -> EagerRunner:
    dtype, runner = model.model.dtype, EagerRunner(model)
    if can_pack(model.device, dtype):
        pack(model.model)
    if has_kernels():
        from rewardsteer.engine.cpu.attention import NativeAttention
        from rewardsteer.engine.cpu.fusing import fuse
        from rewardsteer.engine.cpu.vectors import fits

        fuse(model.model)
        if all(fits(layer.cells.dtype, layer.cells.shape[-1]) for layer in model.pool.layers):
            runner = EagerRunner(model, NativeAttention)
    trim(model.model)
    return runner
