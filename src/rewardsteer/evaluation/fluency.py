"""Perplexity under a language model that had no part in the answers."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rewardsteer.config.models import hide_loading_bars
from rewardsteer.evaluation.metrics import Metric


class Fluency:
    """Measures perplexity. Its model is checked at once, and loaded on first use."""

    def __init__(self, model: str, device: str | None) -> None:
        from rewardsteer.backends.checkpoint import PolicyCheckpoint

        hide_loading_bars()
        self._checkpoint = PolicyCheckpoint(model, device=device, dtype="float32")

    def metric(self, texts: Sequence[str | None]) -> Metric:
        """The median perplexity, since one odd answer can have any."""
        values = self._checkpoint.engine.call(lambda: [self._perplexity(text) if text else None for text in texts])
        return Metric(values, "median", 0)

    @cached_property
    def _model(self) -> Any:
        return self._checkpoint.load()

    def _perplexity(self, text: str) -> float:
        import torch

        tokenizer = self._checkpoint.tokenizer
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        tokens = [start, *tokenizer.encode(text, add_special_tokens=False)][: self._checkpoint.context]
        row = torch.tensor([tokens], device=self._model.device)
        return math.exp(self._model(row, labels=row).loss)
