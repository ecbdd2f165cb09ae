"""Runs sequences on a model's own `generate` and forward pass. Nothing is cached from one sequence to the next."""

from abc import abstractmethod
from contextlib import suppress

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rewardsteer.engine.device import Engine
from rewardsteer.engine.model import counts_positions_along_row, has_length_dependent_rope
from rewardsteer.engine.proof import agree, precision, sample_tokens
from rewardsteer.engine.sequence import Sequence
from rewardsteer.engine.worker import ModelWorker

MAX_ROWS = 32


class StockWorker(ModelWorker):
    """Batches waiting sequences of like length. Unequal ones are padded only if a trial shows it harmless."""

    pad_left: bool
    path = "transformers"

    def __init__(self, engine: Engine, model: PreTrainedModel, context: int) -> None:
        super().__init__(engine)
        self.model = model
        self._context = context
        self._pad: int | None = getattr(model.config.get_text_config(), "pad_token_id", None)
        self._trial = sample_tokens(model, 2).tolist()
        del self._trial[1][4:]
        self._alone = torch.cat([self._last_logits([row]) for row in self._trial])
        self._may_pad = not self._padding_moves_positions() and self._trial_agrees()

    def step(self) -> None:
        """Run one batch. What it leaves unfinished goes to the back of the queue."""
        if not self._waiting:
            return
        batch = self._next_batch()
        self._waiting = [sequence for sequence in self._waiting if sequence not in batch]
        try:
            self._run(batch)
        except Exception as error:
            for sequence in batch:
                sequence.finish(error)
        self._waiting += [sequence for sequence in batch if not sequence.done.done()]

    def close(self) -> None:
        """Let go of the model."""
        super().close()
        del self.model

    def _next_batch(self) -> list[Sequence]:
        """The oldest sequence, and those of its kind that are nearest to it in length."""
        oldest = self._waiting[0]
        alike = [sequence for sequence in self._waiting[1:] if type(sequence) is type(oldest)]
        alike.sort(key=lambda sequence: abs(len(sequence.tokens) - len(oldest.tokens)))
        batch = [oldest]
        for sequence in alike[: MAX_ROWS - 1]:
            if not self._fit_together([*batch, sequence]):
                break
            batch.append(sequence)
        return batch

    def _fit_together(self, sequences: list[Sequence]) -> bool:
        lengths = [len(sequence.tokens) for sequence in sequences]
        in_context = max(lengths) + max(sequence.to_generate for sequence in sequences) <= self._context
        return in_context and (self._may_pad or min(lengths) == max(lengths))

    def _padding_moves_positions(self) -> bool:
        """Whether padding would change a long row, in a way that the short trial cannot show."""
        config = self.model.config.get_text_config()
        return has_length_dependent_rope(config) or (self.pad_left and counts_positions_along_row(self.model))

    def _trial_agrees(self) -> bool:
        with suppress(Exception):  # However a model fails here, the answer is no.
            return agree(self._last_logits(self._trial), self._alone, precision(self.model))
        return False

    def _padded(self, rows: list[list[int]], fill: int | None) -> Tensor:
        width = max(map(len, rows))
        padding = [[fill or 0] * (width - len(row)) for row in rows]
        padded = [extra + row if self.pad_left else row + extra for row, extra in zip(rows, padding, strict=True)]
        return torch.tensor(padded, device=self.model.device)

    def _inputs(self, rows: list[list[int]]) -> dict[str, Tensor]:
        mask = self._padded([[1] * len(row) for row in rows], 0)
        return {"input_ids": self._padded(rows, self._pad), "attention_mask": mask}

    @abstractmethod
    def _last_logits(self, rows: list[list[int]]) -> Tensor:
        """The model's output after each row."""

    @abstractmethod
    def _run(self, sequences: list[Sequence]) -> None:
        """Advance a batch, and finish the sequences that end."""
