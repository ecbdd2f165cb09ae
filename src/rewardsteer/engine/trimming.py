"""Takes Python's overhead and needless operators out of a private model, which on a CPU are a tenth of a step."""

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn

from rewardsteer.engine.packing import is_hooked


def trim(model: nn.Module) -> None:
    """In place, and for inference only."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if norm := ShortNorm.standing_for(child):
                setattr(parent, name, norm)
    for module in model.modules():
        # torch finds these through a slow __getattr__, and calls `forward` through two layers of hook checks.
        vars(module).update(module._parameters, **module._buffers, **module._modules)
        if not is_hooked(module) and "forward" not in vars(module):
            module.__class__ = _called_directly(cast(Any, type(module)))


@functools.cache
def _called_directly(kind: Any) -> Any:
    return type(kind.__name__, (kind,), {"__call__": kind.forward, "__module__": kind.__module__})


class ShortNorm(nn.Module):
    """RMS normalisation in fewer operators."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight = weight  # Some models read its dtype.
        self._scale, self._floor = weight.float() * len(weight) ** 0.5, torch.tensor((epsilon * len(weight)) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return wide.mul(self._scale).div_(torch.linalg.vector_norm(wide, 2, -1, True).hypot_(self._floor)).to(x.dtype)

    @classmethod
    def standing_for(cls, module: Any) -> "ShortNorm | None":
        """Only if it gives what `module` does, both for a tiny input, where epsilon counts, and for a large one."""
        if (
            not type(module).__name__.endswith("RMSNorm")
            or not hasattr(module, "variance_epsilon")
            or is_hooked(module)
        ):
            return None
        norm = cls(module.weight, module.variance_epsilon)
        x = (torch.linspace(-1, 2, len(module.weight)) * torch.tensor([[1e-4], [10.0]])).to(module.weight.dtype)
        theirs, ours = module(x), norm(x)
        close = theirs.dtype == ours.dtype and torch.allclose(
            ours, theirs, rtol=8 * torch.finfo(x.dtype).eps, atol=1e-6
        )
        return norm if close else None
