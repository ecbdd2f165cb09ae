"""Models in this process: on the pool where it is proven to serve them, and on stock transformers otherwise."""

import asyncio
from collections import abc
from collections.abc import Callable

from rewardsteer.backends.base import Continuation, Encoded, Row
from rewardsteer.backends.checkpoint import Checkpoint, PolicyCheckpoint, RewardCheckpoint
from rewardsteer.backends.workers import Worker, classifier_worker, policy_worker
from rewardsteer.core.decoding import Generated
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.core.tokens import Tokens
from rewardsteer.engine.continuation import GivenSequence
from rewardsteer.engine.scheduler import Scheduler
from rewardsteer.engine.sequence import Sequence
from rewardsteer.errors import InputError, ModelError
from rewardsteer.tokenization.chat import Chat

ROW_COST, ROW_COSTS = 0.05, {("pool", "cuda"): 0.003, ("stock", "cpu"): 0.2}


class LocalModel:
    def __init__(self, checkpoint: Checkpoint, worker: Worker) -> None:
        self._model_name = checkpoint.name
        self._vocabulary: int = checkpoint.config.get_text_config().vocab_size
        self.engine, self.dtype = checkpoint.engine, checkpoint.dtype
        self.worker = worker
        self.engine.rest()

    @property
    def name(self) -> str:
        return "pool" if isinstance(self.worker, Scheduler) else "stock"

    def _check_ids(self, tokens: abc.Sequence[int]) -> None:
        if max(tokens) >= self._vocabulary:  # On a GPU this would be fatal to the process.
            raise ModelError(f"The tokenizer gives ids that {self._model_name} does not have: use the model's own.")

    async def _run(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._check_ids(sequence.tokens)
        self.worker.submit(sequences)
        waits = [asyncio.wrap_future(sequence.done) for sequence in sequences]
        try:
            await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()


class LocalPolicy(LocalModel):
    def __init__(self, checkpoint: PolicyCheckpoint, chat: Chat) -> None:
        self.chat = chat
        self._context = checkpoint.context
        super().__init__(checkpoint, checkpoint.engine.call(lambda: policy_worker(checkpoint)))
        self.row_cost = ROW_COSTS.get((self.name, self.engine.device.type), ROW_COST)

    async def generate(self, rows: abc.Sequence[Row], lease: CacheLease, usage: Usage) -> list[Generated]:
        sequences = [
            Sequence(list(row.tokens), lease, usage, row.decoding, row.watch and _relay(row.watch)) for row in rows
        ]
        await self._run(sequences)
        return [Generated(tuple(sequence.generated), tuple(sequence.logprobs)) for sequence in sequences]

    async def logprobs(
        self, continuations: abc.Sequence[Continuation], lease: CacheLease, usage: Usage
    ) -> list[list[float]]:
        """The untempered log-probability of each given token, from one pass over those not read before."""
        sequences = [self._given(continuation, lease, usage) for continuation in continuations if continuation.tokens]
        await self._run([*sequences])
        values = (sequence.values for sequence in sequences)
        return [next(values) if continuation.tokens else [] for continuation in continuations]

    def _given(self, continuation: Continuation, lease: CacheLease, usage: Usage) -> GivenSequence:
        prefix, tokens = continuation
        if not prefix:
            raise InputError("A first token has no log-probability: give a prompt that is not empty.")
        if (length := len(prefix) + len(tokens)) > self._context:
            raise InputError(f"{self._model_name} reads {self._context:,} tokens, not {length:,}: shorten the text.")
        self._check_ids(tokens)
        return GivenSequence.after(prefix, tokens, lease, usage)


def _relay(watch: Callable[[Tokens], bool]) -> Callable[[Sequence], None]:
    """Call `watch` on the event loop, so that the engine never waits for a tokenizer."""
    loop = asyncio.get_running_loop()

    def look(sequence: Sequence, count: int) -> None:
        if not sequence.stopped and not sequence.done.cancelled():
            sequence.stopped = watch(tuple(sequence.generated[:count]))

    def on_token(sequence: Sequence) -> None:
        loop.call_soon_threadsafe(look, sequence, len(sequence.generated))

    return on_token


class LocalClassifier(LocalModel):
    def __init__(self, checkpoint: RewardCheckpoint) -> None:
        worker, self.reach = checkpoint.engine.call(lambda: classifier_worker(checkpoint))
        super().__init__(checkpoint, worker)

    async def classify(self, inputs: abc.Sequence[Encoded], lease: CacheLease) -> list[list[float]]:
        sequences = [
            Sequence(list(self.reach.scored(tokens)), lease, lease.reward, token_types=list(types or ()))
            for tokens, types in inputs
        ]
        await self._run(sequences)
        return [sequence.logits for sequence in sequences]
