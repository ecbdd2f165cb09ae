"""Puts kernels in place of a private model's norms, rotary embedding and gated MLPs.

Nothing is taken on trust from a name: each stand-in must give what the original does on a trial input.
"""

import functools
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn

from rewardsteer.engine.cpu import elementwise
from rewardsteer.engine.cpu.packed_layers import PackedLinear
from rewardsteer.engine.cpu.trimming import bare, is_hooked
from rewardsteer.engine.cpu.vectors import fits

ROTARY = "apply_rotary_pos_emb"


def fuse(model: nn.Module) -> None:
    """Put the kernels in the model, in place and for inference only."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if not any(map(is_hooked, child.modules())) and (fused := _norm_for(child) or _mlp_for(child)):
                setattr(parent, name, fused)
    for module in model.modules():
        module.__class__ = _with_fused_rotary(cast(Any, type(module)))


class FusedNorm(nn.Module):
    """An RMS norm in one kernel."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        self.weight = original.weight
        self._epsilon = original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        """`x`, normalised."""
        fitting = x.dtype == self.weight.dtype and x.shape[-1:] == self.weight.shape
        return elementwise.normalise(x, self.weight, self._epsilon) if fitting else self.original(x)


class FusedMlp(nn.Module):
    """A gated MLP as two products with one kernel between them."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self._both = original.gate_proj.product
        self._down = original.down_proj.product

    def forward(self, x: Tensor) -> Tensor:
        """The MLP's output for `x`."""
        down: Tensor = self._down.whole(elementwise.gate(self._both.whole(x)))
        return down


def _norm_for(module: Any) -> nn.Module | None:
    if not type(module).__name__.endswith("RMSNorm") or not hasattr(module, "variance_epsilon"):
        return None
    weight = getattr(module, "weight", None)
    if weight is None or weight.ndim != 1 or not weight.is_contiguous() or not fits(weight.dtype, len(weight)):
        return None
    # Epsilon counts only for the tiny row.
    trial = (torch.linspace(-1, 2, len(weight)) * torch.tensor([[1e-4], [10.0]])).to(weight.dtype)
    return norm if _agree(module, norm := FusedNorm(module), trial) else None


def _mlp_for(module: Any) -> nn.Module | None:
    gate, up, down = (getattr(module, f"{name}_proj", None) for name in ("gate", "up", "down"))
    if not (isinstance(gate, PackedLinear) and isinstance(up, PackedLinear) and isinstance(down, PackedLinear)):
        return None
    product = gate.product
    if product is not up.product or not fits(product.whole.dtype, *product.sizes) or len(list(module.children())) != 4:
        return None
    # A clamp, or an activation that is only like SiLU, shows at one of these sizes.
    trial = (torch.linspace(0, 500, product.whole.inputs).sin() * torch.tensor([[[0.3], [3.0], [300.0]]])).to(
        product.whole.dtype
    )
    return mlp if _agree(module, mlp := FusedMlp(module), trial) else None


@functools.cache
def _with_fused_rotary(kind: Any) -> Any:
    """The class, with a `forward` that finds another function under the usual name. Its module is left alone."""
    forward = bare(kind.forward)
    if not isinstance(forward, types.FunctionType) or ROTARY not in forward.__code__.co_names:
        return kind
    if (original := forward.__globals__.get(ROTARY)) is None:
        return kind
    rotary = functools.partial(_rotate, original)
    q, k, cos, sin = (torch.linspace(0, 99 + at, 384).sin().view(1, 2, 3, 64) for at in range(4))
    if not _agree(lambda *t: torch.cat(original(*t)), lambda *t: torch.cat(rotary(*t)), q, k, cos[:, 0], sin[:, 0]):
        return kind
    names = forward.__globals__ | {ROTARY: rotary}
    copy = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return type(kind.__name__, (kind,), {"forward": copy, "__module__": kind.__module__})


def _rotate(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    if len(given) == 4 and not named:
        q, k, cos, sin = given
        table = (1, *q.shape[2:])
        if (
            cos.shape == sin.shape == table == (k.shape[0], *k.shape[2:])
            and q.dtype == k.dtype == cos.dtype == sin.dtype
            and q.stride(3) == k.stride(3) == 1
            and cos.is_contiguous()
            and sin.is_contiguous()
            and fits(q.dtype, table[2] // 2)
        ):
            return elementwise.rotate(q, cos, sin), elementwise.rotate(k, cos, sin)
    return original(*given, **named)


def _agree(original: Callable[..., Tensor], stand_in: Callable[..., Tensor], *trial: Tensor) -> bool:
    with suppress(Exception):  # However the original fails on the trial, it is not what the stand-in is.
        theirs = original(*trial)
        ours = stand_in(*trial)
        error, size = ((values.float() ** 2).mean(-1).sqrt() for values in (ours - theirs, theirs))
        tolerance = 1e-5 if theirs.dtype == torch.float32 else 0.015
        return (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape) and bool((error <= tolerance * size).all())
    return False
