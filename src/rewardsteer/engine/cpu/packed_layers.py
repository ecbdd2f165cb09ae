"""Layers and weights that stand in for torch's own, over packed matrices. Model code needs to know nothing of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rewardsteer.engine.cpu.multiplier import Multiplier

Shortcuts = Mapping[Callable[..., Any], Callable[..., Tensor]]


class PackedWeight(Tensor):
    """A weight whose values lie in a packed matrix.

    `shortcuts` has the functions of torch's that can use it as it lies. Any other code that reads it gets a fresh copy
    of the values from `unpack`, which is right but slow.
    """

    _is_param = True  # how torch knows a parameter of another class
    multiplier: Multiplier
    unpack: Callable[[], Tensor]
    shortcuts: Shortcuts

    def __new__(
        cls, shape: Sequence[int], multiplier: Multiplier, unpack: Callable[[], Tensor], shortcuts: Shortcuts
    ) -> Self:
        with torch.inference_mode():  # Otherwise autograd would take what is unpacked for a view of this.
            weight = Tensor._make_wrapper_subclass(cls, shape, dtype=multiplier.dtype, device=torch.device("cpu"))
        weight.multiplier = multiplier
        weight.unpack = unpack
        weight.shortcuts = shortcuts
        return weight

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: object, arguments: Any = (), named: Any = None) -> Any:
        for weight in arguments[:2]:
            if isinstance(weight, PackedWeight) and function in weight.shortcuts:
                return weight.shortcuts[function](*arguments, **named or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **named or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, arguments: Any = (), named: Any = None
    ) -> Any:
        arguments, named = tree_map_only(PackedWeight, lambda weight: weight.unpack(), (arguments, named or {}))
        return function(*arguments, **named)


def matrix_weight(
    multiplier: Multiplier, outputs: range, is_transposed: bool = False, shortcuts: Shortcuts | None = None
) -> PackedWeight:
    """The weights of some of a matrix's outputs. If transposed, they are [inputs, outputs]."""

    def unpack() -> Tensor:
        rows = multiplier.rows(torch.arange(outputs.start, outputs.stop))
        return rows.T.contiguous() if is_transposed else rows

    shape = (len(outputs), multiplier.inputs)
    return PackedWeight(shape[::-1] if is_transposed else shape, multiplier, unpack, shortcuts or {})


def embedding_weight(multiplier: Multiplier) -> PackedWeight:
    """An embedding's table, which may share its matrix with the model's head."""

    def look_up(ids: Tensor, *_: object, **__: object) -> Tensor:
        return multiplier.rows(ids.flatten()).view(*ids.shape, multiplier.inputs)

    return matrix_weight(multiplier, range(multiplier.outputs), shortcuts={F.embedding: look_up})


def experts_weight(multipliers: list[Multiplier], is_transposed: bool) -> PackedWeight:
    """A stack of matrices, from which transformers' loop over the experts takes one at a time."""
    experts = [_expert_weight(multiplier, is_transposed) for multiplier in multipliers]

    def unpack() -> Tensor:
        return torch.stack([expert.unpack() for expert in experts])

    def pick(_: Tensor, index: Any) -> Tensor:
        is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        return experts[index] if is_one else unpack()[index]

    return PackedWeight((len(experts), *experts[0].shape), multipliers[0], unpack, {Tensor.__getitem__: pick})


def _expert_weight(multiplier: Multiplier, is_transposed: bool) -> PackedWeight:
    def multiply(x: Tensor, _: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiplier(x) if bias is None else multiplier(x) + bias

    functions = (torch.matmul, Tensor.matmul, Tensor.__matmul__) if is_transposed else (F.linear,)
    return matrix_weight(multiplier, range(multiplier.outputs), is_transposed, dict.fromkeys(functions, multiply))


class FusedLinear:
    """One packed matrix that stands for one or more linear layers. Those that read the same input share a product."""

    def __init__(self, whole: Multiplier, sizes: list[int]) -> None:
        self.whole = whole
        self.sizes = sizes
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        """What the `index`th layer gives for `x`."""
        if x is self._input and index in self._unclaimed:
            part = self._unclaimed.pop(index)
            self._input = x if self._unclaimed else None
            return part
        result = self.whole(x)
        if len(self.sizes) == 1:
            return result
        self._input = x
        self._unclaimed = dict(enumerate(result.split_with_sizes(self.sizes, -1)))
        return self._unclaimed.pop(index)


class PackedLinear(nn.Linear):
    """A linear layer that is one part of a `FusedLinear`."""

    product: FusedLinear
    index: int

    @classmethod
    def take_over(cls, layer: Any, product: FusedLinear, index: int, is_transposed: bool) -> None:
        """Turn `layer` into one, in place, so that its hooks and whatever refers to it stay."""
        outputs = range(sum(product.sizes[:index]), sum(product.sizes[: index + 1]))
        layer.__class__ = cls
        layer.product = product
        layer.index = index
        layer.in_features = product.whole.inputs
        layer.out_features = len(outputs)
        layer._parameters["weight"] = matrix_weight(product.whole, outputs, is_transposed)

    def forward(self, x: Tensor) -> Tensor:
        """The layer's output for `x`."""
        return self.product.part(self.index, x)
