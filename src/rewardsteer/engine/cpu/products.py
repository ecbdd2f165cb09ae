"""Chooses how this processor multiplies by a matrix: with our kernels, with oneDNN or, failing both, with torch."""

import functools
import importlib.util
import logging
import platform
from collections.abc import Callable

import torch
from torch import Tensor

from rewardsteer.core.openmp import openmp_function
from rewardsteer.engine.cpu import onednn
from rewardsteer.engine.cpu.multiplier import Multiplier
from rewardsteer.errors import ModelError, summary

log = logging.getLogger("rewardsteer")
MultiplierKind = Callable[[list[Tensor], Tensor | None, torch.dtype], Multiplier]

FEWEST_ROUNDED = 64  # outputs. A narrower layer, such as a head or a router, is cheap and decides much.


def has_kernels() -> bool:
    """Whether our kernels can run here. They need LLVM, and torch's OpenMP threads as Linux exposes them."""
    return openmp_function("GOMP_parallel") is not None and importlib.util.find_spec("llvmlite") is not None


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether there are exact products that are quicker than torch's own."""
    return device.type == "cpu" and exact_kind(dtype, 0) is not None


def row_padding(device: torch.device, dtype: torch.dtype) -> Callable[[int], int]:
    """What a step's number of tokens is best rounded up to."""
    return onednn.usual_rows if device.type == "cpu" and exact_kind(dtype, 0) is onednn.OneDnnMultiplier else int


def multiplier_kind(dtype: torch.dtype, outputs: int, inputs: int, bits: int | None) -> MultiplierKind | None:
    """The quickest multiplier for a matrix of this size, which rounds it to `bits` bits if given and if it can."""
    if bits and outputs >= FEWEST_ROUNDED:
        from rewardsteer.engine.cpu import integer_matmul

        if integer_matmul.suits(dtype, inputs):
            kind = integer_matmul.KINDS[bits]
            if reason := _fault(kind, dtype):
                raise ModelError(f"The int{bits} kernels do not work here, because {reason}: leave out quantize.")
            return kind
    return exact_kind(dtype, inputs)


def exact_kind(dtype: torch.dtype, inputs: int) -> MultiplierKind | None:
    """The quickest multiplier that keeps the weights as they are. None leaves the product to torch."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return None
    if has_kernels():
        from rewardsteer.engine.cpu import matmul

        if matmul.suits(dtype, inputs) and _works(matmul.NativeMultiplier, dtype):
            return matmul.NativeMultiplier
    return onednn.OneDnnMultiplier if onednn.suits(dtype) and _works(onednn.OneDnnMultiplier, dtype) else None


@functools.cache
def _works(kind: type[Multiplier], dtype: torch.dtype) -> bool:
    if reason := _fault(kind, dtype):
        log.warning("Models run without %s, and so more slowly, because %s.", kind.name, reason)
    return not reason


@functools.cache
def _fault(kind: MultiplierKind, dtype: torch.dtype) -> str | None:
    """Why a trial product is not torch's, if it is not. It must be known before the plain weights are let go."""
    # Every format holds these small whole numbers exactly, or nearly.
    weight = (torch.arange(72 * 64).view(72, 64) * 7 % 15 - 8).bfloat16()
    x = torch.linspace(0, 900, 13 * 64).sin().view(13, 64).to(dtype)
    bias = torch.linspace(-20, 20, 72).to(dtype)
    plain = x.float() @ weight.float().T + bias
    try:
        error = (kind([weight], bias, dtype)(x) - plain).norm()
    except Exception as failure:  # LLVM and oneDNN share no base class.
        return f"a trial product failed with {summary(failure)}"
    return None if error <= 0.1 * plain.norm() else "a trial product differs from torch's"
