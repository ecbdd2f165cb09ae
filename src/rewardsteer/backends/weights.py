"""Reads a checkpoint's weights one at a time, so that no whole copy in another dtype ever lies in host memory.

transformers maps a safetensors file without reading it if the dtype stays the file's. For another dtype, the model is
built *hollow*, with parameters that take no memory, and is filled from the mapped one.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
TOWERS = ("vision_", "visual", "audio_", "multi_modal_projector")


class Unfilled(NamedTuple):
    """A model, and what gives the values of each of its parameters, once. Without `take`, it has its own."""

    model: PreTrainedModel
    take: Callable[[str], Tensor] | None = None

    def filled(self, device: torch.device) -> PreTrainedModel:
        """The model with plain weights, on `device`."""
        if self.take:
            for name, parameter in self.model.named_parameters():
                parameter.data = self.take(name).to(device, parameter.dtype)
        moved: PreTrainedModel = nn.Module.to(self.model, device)
        return moved


def saved_dtype(name: str) -> torch.dtype | None:
    """The dtype of a checkpoint's floats, if it is in safetensors files and they all have the same one."""

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    files = [find(SAFE_WEIGHTS_NAME)]
    if files == [None] and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        files = [find(shard) for shard in set(json.loads(Path(index).read_bytes())["weight_map"].values())]
    kinds = set()
    for file in filter(None, files):
        with safe_open(file, "pt") as tensors:
            kinds |= {tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118 - it is no dict
    floats = [kind for kind in kinds if kind.startswith(("F", "BF"))]
    return FLOATS.get(floats[0]) if len(floats) == 1 else None


def hollow(like: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """A model as transformers would load `like` in `dtype`, down to its buffers, but for its parameters' values."""
    saved = like.state_dict().keys()
    state = {name: buffer for name, buffer in like.named_buffers() if name in saved}
    state |= {name: torch.zeros((), dtype=dtype).expand(weight.shape) for name, weight in like.named_parameters()}
    kind: Any = type(like)
    model: PreTrainedModel = kind.from_pretrained(None, config=like.config, state_dict=state, dtype=dtype)
    return model.requires_grad_(False)


def text_side(model: PreTrainedModel) -> PreTrainedModel:
    """The model, without the towers that a multimodal one has for images and sound. Text never reaches them."""
    body = model.base_model
    if isinstance(getattr(body, "language_model", None), nn.Module):
        for name in [name for name, _ in body.named_children() if name.startswith(TOWERS)]:
            setattr(body, name, None)
    return model
