"""Notices that a model which the user still holds has been trained or changed in place."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

SAMPLES = 32  # values of each tensor
ADAPTER_STATE = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")  # on PEFT's layers


class Snapshot:
    """What can be seen cheaply of a model's weights: where each tensor is, its count of writes, and a few values.

    Writes through `.data` and by fused optimizers are not counted, so only the values show them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tensors, self._layout = _survey(model)
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._writes = self._count_writes()
        self._samples = _samples(self._tensors)
        self._values = self._read_samples()

    @property
    def was_written(self) -> bool:
        """Whether torch has counted a write. This is quick enough to ask after every call of the model."""
        return self._count_writes() != self._writes

    @property
    def is_stale(self) -> bool:
        """Whether anything that can be seen has changed. This reads from the model's device."""
        return self.was_written or _survey(self._model)[1] != self._layout or self._read_samples() != self._values

    def _count_writes(self) -> list[int]:
        return [tensor._version for tensor in self._counted]

    def _read_samples(self) -> list[bytes]:
        return [torch.cat(alike).view(torch.uint8).cpu().numpy().tobytes() for alike in self._samples]


def _survey(model: nn.Module) -> tuple[list[Tensor], list[object]]:
    """The tensors that the model would save, and their places and its adapters' settings."""
    tensors: list[Tensor] = []
    layout: list[object] = []
    for module in model.modules():
        saved = (buffer for name, buffer in module._buffers.items() if name not in module._non_persistent_buffers_set)
        tensors += [tensor for tensor in (*module._parameters.values(), *saved) if tensor is not None]
        layout += [repr(vars(module)[name]) for name in ADAPTER_STATE if name in vars(module)]
    return tensors, layout + [(id(tensor), _is_plain(tensor) and tensor.data_ptr()) for tensor in tensors]


def _samples(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Views of values spread over each tensor, in groups that can be joined."""
    groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for tensor in filter(_is_plain, tensors):
        stride = tensor.numel() // SAMPLES + 1  # The one more keeps them out of a single column.
        groups[tensor.device, tensor.dtype].append(tensor.data.flatten()[::stride])
    return list(groups.values())


def _is_plain(tensor: Tensor) -> bool:
    is_real = type(tensor.data) is Tensor and not tensor.is_meta
    return is_real and tensor.layout == torch.strided and tensor.is_contiguous()
