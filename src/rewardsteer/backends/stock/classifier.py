"""A classifier on its own forward pass."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rewardsteer.backends.stock.worker import StockWorker
from rewardsteer.engine.cpu.packing import can_pack, pack, row_padding
from rewardsteer.engine.device import Engine
from rewardsteer.engine.model import private_copy
from rewardsteer.engine.sequence import Sequence

MAX_TOKENS = {"cuda": 16384, "cpu": 1024}  # Every other search on the device waits for a batch to end.


class StockClassifier(StockWorker):
    pad_left = False
    _packed = False

    def __init__(self, engine: Engine, model: PreTrainedModel, context: int) -> None:
        super().__init__(engine, model, context)
        if self._may_pad and self._pad is not None and can_pack(model.device, model.dtype):
            self.model = private_copy(model)
            pack(self.model)
            self._packed = True
            if not self._trial_agrees():
                self.model, self._packed = model, False

    def _fit_together(self, sequences: list[Sequence]) -> bool:
        lengths = [len(sequence.tokens) for sequence in sequences]
        padded = max(lengths) * len(sequences)
        worthwhile = padded <= MAX_TOKENS.get(self.model.device.type, 4096) and padded <= 1.2 * sum(lengths) + 32
        return worthwhile and self._pad is not None and super()._fit_together(sequences)

    def _width(self, longest: int) -> int:
        if not self._packed:
            return longest
        padded = row_padding(self.model.device, self.model.dtype)
        return min(padded(longest), self._context)

    def _last_logits(self, rows: list[list[int]], **extra: Tensor) -> Tensor:
        with torch.inference_mode():
            logits: Tensor = self.model(**self._inputs(rows), **extra).logits
        return logits.reshape(len(rows), -1)

    def _run(self, sequences: list[Sequence]) -> None:
        types = [sequence.token_types for sequence in sequences if sequence.token_types]
        extra = {"token_type_ids": self._padded(types, 0)} if types else {}
        for sequence, logits in zip(
            sequences, self._last_logits([sequence.tokens for sequence in sequences], **extra).tolist(), strict=True
        ):
            sequence.logits, sequence.computed = logits, len(sequence.tokens)
            sequence.finish()
