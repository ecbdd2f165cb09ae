"""The memory that holds keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor


class PoolLayer:
    """One attention layer's share: `cells` is [slots, key or value, heads, head size]."""

    def __init__(self, key: Tensor) -> None:
        _, heads, _, size = key.shape
        self.cells = key.new_zeros(1, 2, heads, size)
        # Kernels find the cells through this, so captured graphs and compiled layers outlive a resize.
        self.address = torch.tensor([self.cells.data_ptr()], device=key.device)

    def resize(self, slots: int) -> None:
        cells = self.cells.new_empty(slots, *self.cells.shape[1:])
        kept = min(slots, len(self.cells))
        cells[:kept] = self.cells[:kept]
        self.cells = cells
        self.address.fill_(cells.data_ptr())


class KVPool:
    def __init__(self, layers: Sequence[PoolLayer]) -> None:
        self.layers = layers
        self.slot_bytes = sum(layer.cells[0].nbytes for layer in layers)

    def resize(self, capacity: int) -> None:
        """Make room for slots 1 to `capacity`, beside the scratch slot."""
        for layer in self.layers:
            layer.resize(capacity + 1)
