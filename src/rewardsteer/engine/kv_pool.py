"""The memory that holds keys and values."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

from rewardsteer.engine.state_cache import StateCache
from rewardsteer.engine.step import Step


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
    """What a model remembers by slot: its attention layers' keys and values, and any recurrent layers' `states`.

    Texts of more than `long_after` tokens have other keys than their own starts do, so the two share no slots.
    """

    def __init__(
        self, layers: Sequence[PoolLayer], states: StateCache | None = None, long_after: int = sys.maxsize
    ) -> None:
        self.layers = layers
        self.states = states
        self.long_after = long_after
        self._cell_bytes = sum(layer.cells[0].nbytes for layer in layers)
        # States may take as much memory as keys and values do, but need no more than one a slot.
        self.slot_bytes = self._cell_bytes + (min(self._cell_bytes, states.state_bytes) if states else 0)
        self._capacity = 0

    @property
    def size(self) -> int:
        """The bytes that it takes now."""
        return self._capacity * self._cell_bytes + (self.states.size if self.states else 0)

    def limit_states(self, slots: int) -> None:
        """Keep the states within their part of a budget of that many slots. There is always room for one."""
        if self.states:
            self.states.set_capacity(max(1, slots * (self.slot_bytes - self._cell_bytes) // self.states.state_bytes))

    def stepping(self, step: Step) -> AbstractContextManager[None]:
        """The context in which a runner computes a step."""
        return self.states.stepping(step) if self.states else nullcontext()

    def resize(self, capacity: int) -> None:
        """Make room for slots 1 to `capacity`, beside the scratch slot."""
        for layer in self.layers:
            layer.resize(capacity + 1)
        if self.states:
            self.states.forget_beyond(capacity)
        self._capacity = capacity

    def try_growing(self, capacity: int) -> bool:
        """Resize, or say that the memory is not there and keep every slot."""
        with suppress(RuntimeError):  # Only CUDA has a class for running out of memory.
            self.resize(capacity)
            return True
        with suppress(RuntimeError):  # A layer that stays larger does no harm.
            self.resize(self._capacity)
        return False
