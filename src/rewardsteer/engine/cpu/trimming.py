"""Takes Python's overhead out of a private model, which on a CPU is a tenth of a step."""

import functools
from typing import Any, cast

from torch import nn

WRAPPERS = ("transformers.utils.deprecation", "kernels.")


def trim(model: nn.Module) -> None:
    """Make the model's modules quicker to call, in place and for inference only."""
    for module in model.modules():
        # torch finds these through a slow __getattr__, and calls `forward` through two layers of hook checks.
        vars(module).update(module._parameters, **module._buffers, **module._modules)
        if not is_hooked(module) and "forward" not in vars(module):
            module.__class__ = _called_directly(cast(Any, type(module)))


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than its `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


@functools.cache
def _called_directly(kind: Any) -> Any:
    return type(kind.__name__, (kind,), {"__call__": bare(kind.forward), "__module__": kind.__module__})


def bare(forward: Any) -> Any:
    """The function without the wrappers that accept an argument's old name, or make way for kernels from the hub."""
    while hasattr(forward, "__wrapped__") and getattr(forward, "__globals__", {}).get("__name__", "").startswith(
        WRAPPERS
    ):
        forward = forward.__wrapped__
    return forward
