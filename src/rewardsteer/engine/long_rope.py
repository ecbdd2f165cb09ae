"""Long RoPE (Phi-3 and Phi-4-mini) for packed steps.

Such a model rotates a whole text with other frequencies once it passes a length. Stock code decides that for a whole
pass, so here it is asked for both tables, and each token takes the one that its own text needs.
"""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from rewardsteer.engine.step import IN_LONG_TEXT


class PerTextRope(nn.Module):
    """Stands in for a long RoPE embedding."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        # It rewrites its buffers at each call, so it is neither the user's nor a submodule that others may optimise.
        self._tables = copy.deepcopy(original).forward
        self.threshold = long_rope_threshold(original.config)
        self._is_long: Tensor | None = None

    def unmark(self, positions: Tensor) -> Tensor:
        """Note which of the next pass's tokens are in long texts, and give their plain positions."""
        self._is_long = positions[None, :, None] >= IN_LONG_TEXT
        return positions % IN_LONG_TEXT

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """The cosines and sines, each [1, tokens, size]."""
        assert self._is_long is not None
        short = self._tables(x, position_ids.clamp(max=self.threshold - 1))
        long = self._tables(x, nn.functional.pad(position_ids, (0, 1), value=self.threshold))
        return tuple(torch.where(self._is_long, far[:, :-1], near) for far, near in zip(long, short, strict=True))


def long_rope_threshold(config: PreTrainedConfig) -> int:
    """The length of the longest text that counts as short. Without long RoPE, all do."""
    parameters = getattr(config, "rope_parameters", None) or {}
    is_long_rope = parameters.get("rope_type") == "longrope"
    return int(parameters["original_max_position_embeddings"]) if is_long_rope else sys.maxsize


def wrap_long_rope(model: nn.Module) -> PerTextRope | None:
    """Replace the model's long RoPE embedding in place, if it has exactly one, and give the stand-in."""
    names = [name for name, module in model.named_modules() if getattr(module, "rope_type", None) == "longrope"]
    if len(names) != 1:
        return None
    rope = PerTextRope(model.get_submodule(names[0]))
    model.set_submodule(names[0], rope)
    return rope
