"""What the ways of multiplying by a packed matrix have in common."""

import math
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CACHE_LINE = 64


class Multiplier(ABC):
    """A linear layer's weights and bias, in a layout of their own. It never changes, so copies of a model share it."""

    name: str
    is_exact = True
    reads_rows = True  # whether `rows` is quick enough for an embedding

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        self.outputs = outputs
        self.inputs = inputs
        self.dtype = dtype

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """`x` times the transposed weights, plus the bias."""

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """The weights of the outputs `ids`, [ids, inputs]."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


def allocate(*shape: int, dtype: torch.dtype) -> Tensor:
    """An empty tensor on huge pages, which NumPy asks Linux for. They are quicker both to fill and to read."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def joined(weights: list[Tensor]) -> Tensor:
    """The matrices, one below the other."""
    return torch.cat(weights) if weights[1:] else weights[0]


def padded(tensor: Tensor, length: int) -> Tensor:
    """The tensor, contiguous, with rows of zeros up to `length`."""
    extra = length - len(tensor)
    return (F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, extra)) if extra else tensor).contiguous()
