"""Quicker layers for a CPU: weights laid out for oneDNN once, and sibling projections as one product."""

import platform

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Layers that read the same input, in the order that models call them.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
TUNED_FOR_ROWS = 8


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def usual_rows(count: int) -> int:
    """oneDNN compiles and keeps a kernel for every number of rows that it meets, so meet few."""
    grain = 1 if count <= 16 else 4 if count <= 64 else 8 if count <= 128 else 16
    return -(-count // grain) * grain


class Product:
    """One packed matrix that stands for one or more linear layers."""

    def __init__(self, layers: list[nn.Linear | Conv1D]) -> None:
        weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers]
        self._sizes = [len(weight) for weight in weights]
        self._weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights).contiguous(), TUNED_FOR_ROWS)
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._multiply = torch.ops.mkldnn._linear_pointwise.default
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is self._input and index in self._unclaimed:
            return self._unclaimed.pop(index)
        result: Tensor = self._multiply(x, self._weight, self._bias, "none", [], "")
        if len(self._sizes) == 1:
            return result
        self._input, self._unclaimed = x, dict(enumerate(result.split_with_sizes(self._sizes, -1)))
        return self._unclaimed.pop(index)


class PackedLinear(nn.Module):
    def __init__(self, product: Product, index: int) -> None:
        super().__init__()
        self.product, self.index = product, index

    def forward(self, x: Tensor) -> Tensor:
        return self.product.part(self.index, x)


def pack(model: nn.Module) -> None:
    """Replace the model's plain linear layers, in place."""
    for parent in list(model.modules()):
        plain = {
            name: child
            for name, child in parent.named_children()
            if isinstance(child, nn.Linear | Conv1D) and type(child) in (nn.Linear, Conv1D) and not is_hooked(child)
        }
        fusable = [names for names in SIBLINGS if _alike([plain.get(name) for name in names])]
        alone = [(name,) for name in plain if not any(name in names for names in fusable)]
        for names in (*fusable, *alone):
            product = Product([plain[name] for name in names])
            for index, name in enumerate(names):
                setattr(parent, name, PackedLinear(product, index))


def is_hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def _alike(layers: list[nn.Linear | Conv1D | None]) -> bool:
    linear = [layer for layer in layers if isinstance(layer, nn.Linear)]
    kinds = {(layer.in_features, layer.bias is None, layer.weight.dtype) for layer in linear}
    return len(linear) == len(layers) and len(kinds) == 1
