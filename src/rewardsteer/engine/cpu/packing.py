"""Quicker layers for a CPU: weights laid out once, and sibling projections as one product."""

import importlib.util
import platform
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rewardsteer.core.openmp import openmp_function

# Layers that read the same input, in the order that models call them.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
TUNED_FOR_ROWS = 8
Multiplier = Callable[[Tensor], Tensor]


def has_kernels() -> bool:
    return openmp_function("GOMP_parallel") is not None and importlib.util.find_spec("llvmlite") is not None


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and _multiplier_for(dtype, 0) is not None


def row_padding(device: torch.device, dtype: torch.dtype) -> Callable[[int], int]:
    return usual_rows if device.type == "cpu" and _multiplier_for(dtype, 0) is OneDnnMultiplier else int


def _multiplier_for(dtype: torch.dtype, inputs: int) -> Callable[[Tensor, Tensor | None], Multiplier] | None:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return None
    if has_kernels():
        from rewardsteer.engine.cpu.matmul import NativeMultiplier, suits

        if suits(dtype, inputs):
            return NativeMultiplier
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return None
    fitting = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return OneDnnMultiplier if fitting else None


def usual_rows(count: int) -> int:
    """oneDNN compiles and keeps a kernel for every number of rows that it meets, so meet few."""
    grain = 1 if count <= 16 else 4 if count <= 64 else 8 if count <= 128 else 16
    return -(-count // grain) * grain


class OneDnnMultiplier:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TUNED_FOR_ROWS)
        self._bias, self._multiply = bias, torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = self._multiply(x, self._weight, self._bias, "none", [], "")
        return result


class FusedLinear:
    """One packed matrix that stands for one or more linear layers."""

    def __init__(self, layers: list[nn.Linear | Conv1D]) -> None:
        weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers]
        self.sizes, self.inputs, self.dtype = [len(weight) for weight in weights], weights[0].shape[1], weights[0].dtype
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        multiplier = _multiplier_for(self.dtype, self.inputs)
        assert multiplier is not None
        self.whole = multiplier(torch.cat(weights) if weights[1:] else weights[0], bias)
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is self._input and index in self._unclaimed:
            return self._unclaimed.pop(index)
        result = self.whole(x)
        if len(self.sizes) == 1:
            return result
        self._input, self._unclaimed = x, dict(enumerate(result.split_with_sizes(self.sizes, -1)))
        return self._unclaimed.pop(index)


class PackedLinear(nn.Module):
    def __init__(self, product: FusedLinear, index: int) -> None:
        super().__init__()
        self.product, self.index = product, index

    def forward(self, x: Tensor) -> Tensor:
        return self.product.part(self.index, x)


def pack(model: nn.Module) -> None:
    """Replace the model's plain linear layers, in place."""
    # In cross-attention the queries have another input than the keys and values.
    siblings = SIBLINGS[1:] if getattr(getattr(model, "config", None), "is_encoder_decoder", False) else SIBLINGS
    for parent in list(model.modules()):
        plain = {
            name: child
            for name, child in parent.named_children()
            if isinstance(child, nn.Linear | Conv1D) and type(child) in (nn.Linear, Conv1D) and not is_hooked(child)
        }
        fusable = [names for names in siblings if _alike([plain.get(name) for name in names])]
        alone = [(name,) for name in plain if not any(name in names for names in fusable)]
        for names in (*fusable, *alone):
            product = FusedLinear([plain[name] for name in names])
            for index, name in enumerate(names):
                setattr(parent, name, PackedLinear(product, index))


def is_hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def _alike(layers: list[nn.Linear | Conv1D | None]) -> bool:
    linear = [layer for layer in layers if isinstance(layer, nn.Linear)]
    kinds = {(layer.in_features, layer.bias is None, layer.weight.dtype) for layer in linear}
    return len(linear) == len(layers) and len(kinds) == 1
