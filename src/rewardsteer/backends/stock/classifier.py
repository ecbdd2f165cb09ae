"""A classifier on its own forward pass."""

import logging

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rewardsteer.backends.stock.worker import StockWorker
from rewardsteer.engine.cpu.products import has_kernels
from rewardsteer.engine.device import Engine
from rewardsteer.engine.sequence import Sequence

log = logging.getLogger("rewardsteer")

MAX_TOKENS = {"cuda": 16384, "cpu": 1024}  # Every other search on the device waits for a batch to end.
NO_KERNEL = "This classifier runs without our attention kernel, because a trial pass failed with it."


class StockClassifier(StockWorker):
    """Scores batches of whole texts: for encoders, encoder-decoders and whatever else the pool cannot serve."""

    pad_left = False

    def __init__(self, engine: Engine, model: PreTrainedModel, context: int) -> None:
        # An encoder-decoder is read at its last end token. Each row of a batch must have one, and equally many.
        self._end: int | None = model.config.eos_token_id if model.config.is_encoder_decoder else None
        self._options = {"use_cache": False} if model.config.is_encoder_decoder else {}
        super().__init__(engine, model, context)
        if model.device.type == "cpu" and has_kernels() and self._may_pad:
            self._try_attention_kernel()
            self._try_disentangled_kernel()

    def _try_attention_kernel(self) -> None:
        from rewardsteer.engine.cpu.encoder_attention import IMPLEMENTATION

        config = self.model.config
        if config._attn_implementation == "sdpa" and self.model._supports_attention_backend:
            config._attn_implementation = IMPLEMENTATION
            if not self._trial_agrees():
                config._attn_implementation = "sdpa"
                log.warning(NO_KERNEL)

    def _try_disentangled_kernel(self) -> None:
        from rewardsteer.engine.cpu.disentangled_attention import DisentangledAttention, disentangled_layers

        layers = list(disentangled_layers(self.model, self.model.dtype))
        for layer in layers:
            layer.forward = DisentangledAttention(layer)
        if layers and not self._trial_agrees():
            for layer in layers:
                del layer.forward
            log.warning(NO_KERNEL)

    def _fit_together(self, sequences: list[Sequence]) -> bool:
        lengths = [len(sequence.tokens) for sequence in sequences]
        padded = max(lengths) * len(sequences)
        worthwhile = padded <= MAX_TOKENS.get(self.model.device.type, 4096) and padded <= 1.2 * sum(lengths) + 32
        ends = {self._ended(sequence.tokens).count(self._end) for sequence in sequences if self._end is not None}
        return worthwhile and len(ends) <= 1 and self._pad is not None and super()._fit_together(sequences)

    def _ended(self, row: list[int]) -> list[int]:
        return row if self._end is None or self._end in row else [*row[: self._context - 1], self._end]

    def _last_logits(self, rows: list[list[int]], **extra: Tensor) -> Tensor:
        inputs = self._inputs([self._ended(row) for row in rows])
        with torch.inference_mode():
            logits: Tensor = self.model(**inputs, **self._options, **extra).logits
        return logits.reshape(len(rows), -1)

    def _run(self, sequences: list[Sequence]) -> None:
        types = [sequence.token_types for sequence in sequences if sequence.token_types]
        extra = {"token_type_ids": self._padded(types, 0)} if types and self._end is None else {}
        outputs = self._last_logits([sequence.tokens for sequence in sequences], **extra).tolist()
        for sequence, logits in zip(sequences, outputs, strict=True):
            sequence.logits = logits
            sequence.computed = len(sequence.tokens)
            sequence.finish()
