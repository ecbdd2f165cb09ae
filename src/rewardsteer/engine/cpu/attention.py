"""Lays a step out for the attention kernel, and calls it."""

import numpy as np
import torch
from torch import Tensor

from rewardsteer.engine.cpu.attention_kernel import LARGEST_TILE, Shape, attention_kernel
from rewardsteer.engine.cpu.compiling import threads_for
from rewardsteer.engine.kv_pool import PoolLayer
from rewardsteer.engine.step import NO_WINDOW, TokenRun

TASKS_A_THREAD = 4
WORTH_THREADS = 256  # slots read, over all tokens


class NativeAttention:
    """One step's plan, which every layer follows."""

    def __init__(self, runs: list[TokenRun], writes: Tensor) -> None:
        """Tokens past the runs are padding: they write to the scratch slot, and attend to one real slot."""
        tokens = self._tokens = len(writes)
        head = np.empty((tokens, 3), np.int32)
        start = 3 * tokens
        head[:, 0] = writes.numpy()
        head[:, 1:] = start, 1
        for first, size, path in runs:
            head[first : first + size, 1] = start
            head[first : first + size, 2] = range(len(path) - size + 1, len(path) + 1)
            start += len(path)
        self._plan = torch.from_numpy(np.concatenate([head.ravel(), *(run.path for run in runs)], dtype=np.int32))
        self._threads = threads_for(head[:, 2].sum() > WORTH_THREADS)
        tasks = TASKS_A_THREAD * self._threads
        self._tile = min(LARGEST_TILE, max(1, tokens // tasks))
        self._parts = -(-tasks // tokens) if self._threads > 1 else 1

    def __call__(
        self, layer: PoolLayer, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """q is [1, heads, tokens, size], and the result [1, tokens, heads, size]."""
        _, heads, tokens, size = q.shape
        cells = layer.cells
        if tokens != self._tokens or cells.shape[2:] != (k.shape[1], size):  # The kernel would read out of bounds.
            raise ValueError(f"Attention was given {tuple(q.shape)} in a step of {self._tokens} tokens.")
        shape = Shape(cells.dtype, heads, k.shape[1], size, scale, softcap, layer.sinks is not None)
        q, k, v = (
            part if part.dtype == shape.dtype and part.stride(3) == 1 else part.to(cells).contiguous()
            for part in (q, k, v)
        )
        out = cells.new_empty((1, tokens, heads, size))
        attention_kernel(shape)(
            self._threads,
            *(q.data_ptr(), *q.stride()[1:3], k.data_ptr(), *k.stride()[1:3], v.data_ptr(), *v.stride()[1:3]),
            *(
                out.data_ptr(),
                cells.data_ptr(),
                self._plan.data_ptr(),
                0 if layer.sinks is None else layer.sinks.data_ptr(),
            ),
            *(tokens, self._tile, min(self._parts, shape.kv_heads), window or NO_WINDOW),
        )
        return out
