"""A policy on its own `generate`."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from rewardsteer.backends.stock.worker import StockWorker
from rewardsteer.engine.device import Engine
from rewardsteer.engine.sampler import choose
from rewardsteer.engine.sequence import Sequence


class StockGenerator(StockWorker):
    pad_left = True

    def __init__(self, engine: Engine, model: PreTrainedModel, context: int) -> None:
        model.generation_config = GenerationConfig()  # The model's own penalties and end tokens must not apply.
        super().__init__(engine, model, context)

    def _generate(self, rows: list[list[int]], **options: Any) -> Any:
        return self.model.generate(**self._inputs(rows), do_sample=False, pad_token_id=0, **options)  # type: ignore[operator]

    def _last_logits(self, rows: list[list[int]]) -> Tensor:
        logits: Tensor = self._generate(
            rows, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        ).logits[0]
        return logits

    def _run(self, sequences: list[Sequence]) -> None:
        """`generate` keeps the cache, and our sampler picks the tokens, so a seed means the same on every backend."""
        live = dict(enumerate(sequences))

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            forced = torch.zeros_like(logits)
            for (row, sequence), token in zip(
                list(live.items()), choose(logits[list(live)], list(live.values())), strict=True
            ):
                forced[row, token] = 1
                sequence.computed = len(sequence.tokens)
                if sequence.append(token) or sequence.done.cancelled():
                    live.pop(row).finish()
            return forced

        def done(tokens: Tensor, *_: object, **__: object) -> Tensor:
            return torch.full((len(tokens),), not live, device=tokens.device)

        self._generate(
            [sequence.tokens for sequence in sequences],
            max_new_tokens=max(sequence.to_generate for sequence in sequences),
            logits_processor=LogitsProcessorList([pick]),
            stopping_criteria=StoppingCriteriaList([done]),
        )
