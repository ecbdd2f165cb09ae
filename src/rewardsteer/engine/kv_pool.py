"""The memory that holds keys and values."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor


class PoolLayer:
    """One attention layer's share: `cells` is [slots, key or value, heads, head size].

    `sinks`, if the layer has them, is one more score in each query head's softmax, whose value is zero.
    """

    def __init__(self, key: Tensor, sinks: Tensor | None = None) -> None:
        _, heads, _, size = key.shape
        self.sinks = None if sinks is None else sinks.detach().to(key.device, torch.float32)
        self.cells = key.new_zeros(1, 2, heads, size)
        # Kernels find the cells through this, so captured graphs and compiled layers outlive a resize.
        self.address = torch.tensor([self.cells.data_ptr()], device=key.device)

    def resize(self, slots: int) -> None:
        """Move to new memory for that many slots, keeping those that fit."""
        if slots == len(self.cells):
            return
        cells = self.cells.new_empty(slots, *self.cells.shape[1:])
        kept = min(slots, len(self.cells))
        cells[:kept] = self.cells[:kept]
        self.cells = cells
        self.address.fill_(cells.data_ptr())


class KVPool:
    """The keys and values of all of a model's attention layers, by slot."""

    def __init__(self, layers: Sequence[PoolLayer]) -> None:
        self.layers = layers
        self.slot_bytes = sum(layer.cells[0].nbytes for layer in layers)
        self._capacity = 0

    def resize(self, capacity: int) -> None:
        """Make room for slots 1 to `capacity`, beside the scratch slot."""
        for layer in self.layers:
            layer.resize(capacity + 1)
        self._capacity = capacity

    def try_growing(self, capacity: int) -> bool:
        """Resize, or say that the memory is not there and keep every slot."""
        with suppress(RuntimeError):  # Only CUDA has a class for running out of memory.
            self.resize(capacity)
            return True
        with suppress(RuntimeError):  # A layer that stays larger does no harm.
            self.resize(self._capacity)
        return False
