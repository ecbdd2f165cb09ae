"""Packed products from oneDNN, which torch ships on x86. They serve where our kernels cannot, or are slower."""

import torch
from torch import Tensor

from rewardsteer.engine.cpu.multiplier import Multiplier, joined, padded

TUNED_FOR_ROWS = 8


def suits(dtype: torch.dtype) -> bool:
    """Whether this build of torch has packed products in `dtype` for this processor."""
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def usual_rows(count: int) -> int:
    """`count`, rounded up. oneDNN compiles and keeps a kernel for every number of rows that it meets, so meet few."""
    grain = 1 if count <= 16 else 4 if count <= 64 else 8 if count <= 128 else 16
    return -(-count // grain) * grain


class OneDnnMultiplier(Multiplier):
    """Multiplies by the weights as they are, in oneDNN's own layout."""

    name = "oneDNN products"
    reads_rows = False

    def __init__(self, weights: list[Tensor], bias: Tensor | None, dtype: torch.dtype) -> None:
        weight = joined(weights).to(dtype).contiguous()
        super().__init__(len(weight), weight.shape[1], dtype)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, TUNED_FOR_ROWS)
        self._bias = None if bias is None else bias.to(dtype)
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.numel() // self.inputs
        if usual_rows(rows) != rows:
            return self(padded(x.reshape(rows, -1), usual_rows(rows)))[:rows].view(*x.shape[:-1], -1)
        result: Tensor = self._multiply(x, self._weight, self._bias, "none", [], "")
        return result

    def rows(self, ids: Tensor) -> Tensor:
        """The weights of the outputs `ids`, [ids, inputs]."""
        weight: Tensor = self._weight.to_dense()
        return weight[ids]
