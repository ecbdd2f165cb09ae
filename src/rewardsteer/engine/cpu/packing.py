"""Lays a model's matrices out for a CPU, one at a time, and lets each plain one go: weights are held once."""

import ctypes
import mmap
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rewardsteer.engine.cpu.packed_layers import (
    FusedLinear,
    PackedLinear,
    PackedWeight,
    embedding_weight,
    experts_weight,
)
from rewardsteer.engine.cpu.products import MultiplierKind, multiplier_kind

# Layers that read the same input, in the order that models call them.
ATTENTION_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("q_lin", "k_lin", "v_lin"))
MLP_SIBLINGS = (("gate_proj", "up_proj"),)
VOCABULARY_BITS = 8  # An error in the head goes straight into the logits, so it never has fewer.
LARGE_TABLE = 2**22  # weights


def pack(model: PreTrainedModel, bits: int | None = None, take: Callable[[str], Tensor] | None = None) -> None:
    """Put packed matrices in place of the plain ones, rounded to `bits` bits if given.

    Without `take`, the model's own weights are read, and left as they are for whoever shares them. With it, each
    parameter's values are taken once by name, in any dtype, and nobody may read that tensor afterwards.
    """
    packer = _Packer(model, bits, take)
    head = model.get_output_embeddings()
    # The largest go first, so that their plain copies are gone before memory is at its fullest.
    groups = sorted(_linear_groups(model), key=lambda layers: layers[0] is not head)
    for layers in groups[:1]:
        packer.pack_linear(layers, is_head=layers[0] is head)
    packer.pack_embeddings()
    for layers in groups[1:]:
        packer.pack_linear(layers, is_head=False)
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "has_gate"):  # as transformers marks its experts
            packer.pack_experts(module)
    packer.fill_the_rest()


def products_of(model: nn.Module) -> Counter[str]:
    """How many of the weights of a model's matrices each kind of product reads."""
    counts: Counter[str] = Counter()
    for module in model.modules():
        for weight in module.parameters(recurse=False) if not isinstance(module, nn.Embedding) else ():
            if weight.ndim > 1:
                name = weight.multiplier.name if isinstance(weight, PackedWeight) else "torch products"
                counts[name] += weight.numel()
    return counts


def main_products(model: nn.Module) -> str:
    """The name of the products that read most of a model's weights."""
    return products_of(model).most_common(1)[0][0]


def is_rounded(model: nn.Module) -> bool:
    """Whether any of a model's products round their weights and activations to integers."""
    return any(isinstance(weight, PackedWeight) and not weight.multiplier.is_exact for weight in model.parameters())


def release_pages(address: int, size: int) -> None:
    """Give memory that will not be read again back to Linux. Pages of a mapped file count as ours until then."""
    first = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


class _Packer:
    def __init__(self, model: PreTrainedModel, bits: int | None, take: Callable[[str], Tensor] | None) -> None:
        self._model = model
        self._bits = bits
        self._take_named = take
        self._untaken = {id(weight): name for name, weight in model.named_parameters()}
        self._holders: defaultdict[int, list[nn.Module]] = defaultdict(list)
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                self._holders[id(weight)].append(module)

    def pack_linear(self, layers: list[Any], is_head: bool) -> None:
        own = layers[0].weight
        is_transposed = isinstance(layers[0], Conv1D)
        sizes = [layer.weight.shape[is_transposed] for layer in layers]
        tables = [holder for holder in self._holders[id(own)] if _is_table(holder)]
        is_shared = sum(len(self._holders[id(layer.weight)]) for layer in layers) > len(layers) + len(tables)
        kind = self._kind(own, sum(sizes), own.shape[not is_transposed], is_head)
        if kind is None or is_shared:
            return
        weights = [self._take(layer.weight) for layer in layers]
        bias = None if layers[0].bias is None else torch.cat([self._fill(layer.bias) for layer in layers])
        multiplier = kind([weight.T if is_transposed else weight for weight in weights], bias, own.dtype)
        product = FusedLinear(multiplier, sizes)
        for index, layer in enumerate(layers):
            PackedLinear.take_over(layer, product, index, is_transposed)
        if tables and not multiplier.reads_rows:
            own.data = weights[0].to(own.dtype)
            return
        _set_weight(tables, embedding_weight(multiplier))
        self._release(weights)

    def pack_embeddings(self) -> None:
        """Tables that no head shares. Packing one makes nothing quicker, so it is done only to save memory."""
        for table in filter(_is_table, self._model.modules()):
            own: Any = table.weight
            if id(own) not in self._untaken or type(own) is not nn.Parameter or own.numel() < LARGE_TABLE:
                continue
            holders = self._holders[id(own)]
            weight = self._take(own)
            saves_memory = self._bits or weight.dtype != own.dtype
            kind = self._kind(own, len(own), own.shape[1], is_vocabulary=True) if saves_memory else None
            multiplier = kind([weight], None, own.dtype) if kind and all(map(_is_table, holders)) else None
            if multiplier and multiplier.reads_rows:
                _set_weight(holders, embedding_weight(multiplier))
                self._release([weight])
            else:
                own.data = weight.to(own.dtype)

    def pack_experts(self, experts: Any) -> None:
        for name, own in list(experts.named_parameters(recurse=False)):
            if own.ndim != 3 or len(self._holders[id(own)]) > 1:
                continue
            outputs, inputs = (own.mT if experts.is_transposed else own).shape[1:]
            if kind := self._kind(own, outputs, inputs, is_vocabulary=False):
                stack = self._take(own)
                multipliers = [kind([each], None, own.dtype) for each in (stack.mT if experts.is_transposed else stack)]
                experts._parameters[name] = experts_weight(multipliers, experts.is_transposed)
                experts.config._experts_implementation = "eager"  # The others read the whole stack.
                self._release([stack])

    def fill_the_rest(self) -> None:
        for parameter in self._model.parameters():
            self._fill(parameter)

    def _kind(self, weight: Tensor, outputs: int, inputs: int, is_vocabulary: bool) -> MultiplierKind | None:
        if type(weight) is not nn.Parameter or weight.device.type != "cpu":  # It is quantised or offloaded already.
            return None
        return multiplier_kind(
            weight.dtype, outputs, inputs, self._bits and (VOCABULARY_BITS if is_vocabulary else self._bits)
        )

    def _take(self, parameter: Tensor) -> Tensor:
        name = self._untaken.pop(id(parameter))
        return self._take_named(name) if self._take_named else parameter.data

    def _fill(self, parameter: Tensor) -> Tensor:
        if self._take_named and id(parameter) in self._untaken and type(parameter) is nn.Parameter:
            parameter.data = self._take(parameter).to(parameter.dtype)
        return parameter

    def _release(self, weights: list[Tensor]) -> None:
        for weight in weights if self._take_named else ():
            if weight.is_contiguous():
                release_pages(weight.data_ptr(), weight.nbytes)


def _linear_groups(model: PreTrainedModel) -> Iterator[list[nn.Module]]:
    """The plain linear layers, with siblings together. A causal classifier's head is read as it is, in float32."""
    # In cross-attention the queries have another input than the keys and values.
    siblings = MLP_SIBLINGS if model.config.is_encoder_decoder else ATTENTION_SIBLINGS + MLP_SIBLINGS
    seen = {getattr(model, "score", None)}
    for parent in model.modules():
        plain = {name: child for name, child in parent.named_children() if _is_linear(child) and child not in seen}
        seen.update(plain.values())
        for names in siblings:
            if _alike([plain.get(name) for name in names]):
                yield [plain.pop(name) for name in names]
        yield from ([layer] for layer in plain.values())


def _is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)


def _is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.max_norm is None


def _set_weight(modules: list[Any], weight: PackedWeight) -> None:
    for module in modules:
        module._parameters["weight"] = weight


def _alike(layers: list[nn.Module | None]) -> bool:
    linear = [layer for layer in layers if isinstance(layer, nn.Linear)]
    kinds = {(layer.in_features, layer.bias is None, layer.weight.dtype) for layer in linear}
    return len(linear) == len(layers) and len(kinds) == 1
