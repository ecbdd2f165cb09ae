"""Models in this process: on the pool where it is proven to serve them, and on stock transformers otherwise."""

import asyncio
import weakref
from collections import abc

from rewardsteer.backends.base import Continuation, Encoded, Row
from rewardsteer.backends.checkpoint import Checkpoint, PolicyCheckpoint, RewardCheckpoint
from rewardsteer.backends.relay import Relay
from rewardsteer.backends.snapshot import Snapshot
from rewardsteer.backends.workers import Worker, classifier_worker, policy_worker
from rewardsteer.core.decoding import Generated
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.engine.continuation import GivenSequence
from rewardsteer.engine.device import Engine
from rewardsteer.engine.scheduler import Scheduler
from rewardsteer.engine.sequence import Sequence
from rewardsteer.engine.worker import WEIGHTS_CHANGED
from rewardsteer.errors import InputError, ModelError
from rewardsteer.tokenization.chat import Chat

ROW_COST = 0.05
ROW_COSTS = {("pool", "cuda"): 0.003, ("stock", "cpu"): 0.2}


class LocalModel:
    """A model on one of this process's devices. If the user changes its weights, the next search loads it again."""

    _checkpoint: Checkpoint

    def __init__(self) -> None:
        self.engine = self._checkpoint.engine
        self.dtype = self._checkpoint.dtype
        self._weights_at_start: weakref.WeakKeyDictionary[CacheLease, Snapshot | None] = weakref.WeakKeyDictionary()
        self._retire: abc.Callable[[], object] = lambda: None
        self.engine.call(self._load)
        self.engine.rest()

    @property
    def name(self) -> str:
        """The backend: "pool" or "stock"."""
        return "pool" if isinstance(self.worker, Scheduler) else "stock"

    @property
    def path(self) -> str:
        """How its steps are computed, such as "cuda graphs", "torch" or "transformers"."""
        return self.worker.path

    def _new_worker(self) -> Worker:
        raise NotImplementedError

    def _load(self) -> None:
        source = self._checkpoint.loaded
        weights = None if source is None else Snapshot(source)
        self.worker = self.engine.making_room(self._new_worker)
        self._weights = weights
        self._vocabulary: int = self._checkpoint.config.get_text_config().vocab_size
        self._retire()
        self._retire = weakref.finalize(self, _retire, self.engine, self.worker)
        self._retire.atexit = False

    def _current_weights(self) -> Snapshot | None:
        if self._weights and self._weights.is_stale:
            self._load()
        return self._weights

    async def _run(self, sequences: list[Sequence], lease: CacheLease) -> None:
        """Run sequences to their ends, on the weights that their search began with."""
        self.engine.check_usable()
        if self._weights and lease not in self._weights_at_start:
            self._weights_at_start[lease] = await asyncio.wrap_future(self.engine.submit(self._current_weights))
        for sequence in sequences:
            self._check_ids(sequence.tokens)
            if isinstance(sequence, GivenSequence):
                self._check_ids(sequence.given)
        await _to_their_ends(self.worker, sequences)
        weights = self._weights_at_start.get(lease)
        if weights and (weights is not self._weights or weights.was_written):
            raise ModelError(WEIGHTS_CHANGED)

    def _check_ids(self, tokens: abc.Sequence[int]) -> None:
        if max(tokens) >= self._vocabulary:  # On a GPU this would be fatal to the process.
            name = self._checkpoint.name
            raise ModelError(f"The tokenizer gives ids that {name} does not have: use the model's own.")


async def _to_their_ends(worker: Worker, sequences: list[Sequence]) -> None:
    worker.submit(sequences)
    waits = [asyncio.wrap_future(sequence.done) for sequence in sequences]
    try:
        await asyncio.gather(*waits)
    finally:
        for wait in waits:
            wait.cancel()


def _retire(engine: Engine, worker: Worker) -> None:
    """Free a worker's memory on the engine's thread, where no step or capture can be under way."""
    engine.post(worker.close)
    engine.post(engine.free_memory)
    engine.post(engine.divide_budget)


class LocalPolicy(LocalModel):
    """A language model in this process."""

    reads_in_one_pass = True
    _checkpoint: PolicyCheckpoint

    def __init__(self, checkpoint: PolicyCheckpoint, chat: Chat) -> None:
        self.chat = chat
        self._checkpoint = checkpoint
        super().__init__()
        self.row_cost = ROW_COSTS.get((self.name, self.engine.device.type), ROW_COST)

    async def generate(self, rows: abc.Sequence[Row], lease: CacheLease, usage: Usage) -> list[Generated]:
        """The new tokens of each row. If a row's `watch` raises, all rows stop and the error is raised here."""
        sequences = [Sequence(list(row.tokens), lease, usage, row.decoding) for row in rows]
        relay = Relay(sequences, [row.watch for row in rows])
        try:
            await self._run(sequences, lease)
        finally:
            relay.close()
        if relay.error:
            raise relay.error
        return [Generated(tuple(sequence.generated), tuple(sequence.logprobs)) for sequence in sequences]

    async def logprobs(
        self, continuations: abc.Sequence[Continuation], lease: CacheLease, usage: Usage
    ) -> list[list[float]]:
        """The untempered log-probability of each given token, from one pass over those not read before."""
        sequences = [self._given(continuation, lease, usage) for continuation in continuations if continuation.tokens]
        await self._run([*sequences], lease)
        values = (sequence.values for sequence in sequences)
        return [next(values) if continuation.tokens else [] for continuation in continuations]

    def _new_worker(self) -> Worker:
        return policy_worker(self._checkpoint)

    def _given(self, continuation: Continuation, lease: CacheLease, usage: Usage) -> GivenSequence:
        prefix, tokens = continuation
        if not prefix:
            raise InputError("A first token has no log-probability: give a prompt that is not empty.")
        if (length := len(prefix) + len(tokens)) > (context := self._checkpoint.context):
            raise InputError(f"{self._checkpoint.name} reads {context:,} tokens, not {length:,}: shorten the text.")
        return GivenSequence.after(prefix, tokens, lease, usage)


class LocalClassifier(LocalModel):
    """A reward model or classifier in this process."""

    _checkpoint: RewardCheckpoint

    def __init__(self, checkpoint: RewardCheckpoint) -> None:
        self._checkpoint = checkpoint
        super().__init__()

    async def classify(self, inputs: abc.Sequence[Encoded], lease: CacheLease) -> list[list[float]]:
        """The raw logits of each input."""
        sequences = [
            Sequence(list(self.reach.scored(tokens)), lease, lease.reward, token_types=list(types or ()))
            for tokens, types in inputs
        ]
        await self._run(sequences, lease)
        return [sequence.logits for sequence in sequences]

    def _new_worker(self) -> Worker:
        worker, self.reach = classifier_worker(self._checkpoint)
        return worker
