"""A policy on its own `generate`."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from rewardsteer.backends.stock.worker import StockWorker
from rewardsteer.engine.continuation import GivenSequence, logprobs_of
from rewardsteer.engine.device import Engine
from rewardsteer.engine.sampler import choose
from rewardsteer.engine.sequence import Sequence

MAX_OUTPUTS = 512  # rows of logits in a batch of given sequences; a longer one runs alone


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

    def _fit_together(self, sequences: list[Sequence]) -> bool:
        given = _given(sequences)
        return super()._fit_together(sequences) and (not given or len(given) * _outputs_kept(given) <= MAX_OUTPUTS)

    def _run(self, sequences: list[Sequence]) -> None:
        if given := _given(sequences):
            self._read(given)
        else:
            self._decode(sequences)

    def _read(self, sequences: list[GivenSequence]) -> None:
        """One forward pass. The padding goes on the right, where no token of a causal model sees it."""
        rows = [torch.tensor(sequence.tokens) for sequence in sequences]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.model.device)
        trims = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        options = {"logits_to_keep": _outputs_kept(sequences)} if trims else {}
        with torch.inference_mode():
            output = self.model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, **options)
        for sequence, logits in zip(sequences, output.logits, strict=True):
            end = len(logits) - (tokens.shape[1] - len(sequence.tokens))
            count = len(sequence.given)
            sequence.values = logprobs_of(logits[end - count : end], list(range(count)), list(sequence.given))
            sequence.computed = len(sequence.tokens)
            sequence.finish()

    def _decode(self, sequences: list[Sequence]) -> None:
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


def _given(sequences: list[Sequence]) -> list[GivenSequence]:
    return [sequence for sequence in sequences if isinstance(sequence, GivenSequence)]


def _outputs_kept(sequences: list[GivenSequence]) -> int:
    """How many of a padded batch's last positions hold every wanted output."""
    first = min(len(sequence.tokens) - len(sequence.given) for sequence in sequences)
    return max(len(sequence.tokens) for sequence in sequences) - first
