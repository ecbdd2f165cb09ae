"""A policy on its own `generate`."""

import inspect
import time
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from rewardsteer.backends.stock.worker import StockWorker
from rewardsteer.engine.continuation import GivenSequence, logprobs_of
from rewardsteer.engine.device import Engine
from rewardsteer.engine.long_rope import long_rope_threshold
from rewardsteer.engine.sampler import choose
from rewardsteer.engine.sequence import Sequence

MAX_OUTPUTS = 512  # rows of logits in a batch of given sequences; a longer one runs alone
DECODING_PER_PREFILL = 4  # so that taking turns costs at most a quarter more


class StockGenerator(StockWorker):
    """Decodes batches with `generate`. Between tokens, the device's other models get their steps."""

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
        turn = DecodingTurn(sequences)
        leases = {sequence.lease for sequence in sequences}
        long_after = long_rope_threshold(self.model.config.get_text_config())

        def should_end(tokens: Tensor, *_: object, **__: object) -> Tensor:
            self.engine.give_way()
            others_wait = self.engine.is_interrupting or any(other.lease not in leases for other in self._waiting)
            turns_long = tokens.shape[1] - 1 == long_after  # Its cache no longer holds, so it must be read again.
            ends = not turn.live or turns_long or (others_wait and turn.has_repaid_prefill)
            return torch.full((len(tokens),), ends, device=tokens.device)

        self._generate(
            [sequence.tokens for sequence in sequences],
            max_new_tokens=max(sequence.to_generate for sequence in sequences),
            logits_processor=LogitsProcessorList([turn.pick]),
            stopping_criteria=StoppingCriteriaList([should_end]),
        )


class DecodingTurn:
    """One call of `generate`. It may end early to let other searches in, and its rows are then read again."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.live = dict(enumerate(sequences))
        self._started = time.perf_counter()
        self._prefill_time = 0.0
        self._steps = 0

    @property
    def has_repaid_prefill(self) -> bool:
        """Whether it has decoded for so long that reading its rows again would add little."""
        decoding_time = time.perf_counter() - self._started - self._prefill_time
        return decoding_time >= DECODING_PER_PREFILL * self._prefill_time

    def pick(self, _: Tensor, logits: Tensor) -> Tensor:
        """A logits processor that leaves `generate` only our sampler's choice."""
        if not self._steps:
            self._prefill_time = time.perf_counter() - self._started
        forced = torch.zeros_like(logits)
        tokens = choose(logits[list(self.live)], list(self.live.values()))
        for (row, sequence), token in zip(list(self.live.items()), tokens, strict=True):
            forced[row, token] = 1
            sequence.computed += 1 if self._steps else len(sequence.tokens)
            if sequence.append(token) or sequence.done.cancelled():
                self.live.pop(row).finish()
        self._steps += 1
        return forced


def _given(sequences: list[Sequence]) -> list[GivenSequence]:
    return [sequence for sequence in sequences if isinstance(sequence, GivenSequence)]


def _outputs_kept(sequences: list[GivenSequence]) -> int:
    """How many of a padded batch's last positions hold every wanted output."""
    first = min(len(sequence.tokens) - len(sequence.given) for sequence in sequences)
    return max(len(sequence.tokens) for sequence in sequences) - first
