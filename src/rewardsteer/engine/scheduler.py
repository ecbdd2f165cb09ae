"""Decides what goes into each step of one model, and who keeps their slots when the pool is full."""

from collections import defaultdict
from itertools import count, groupby
from typing import Protocol

import torch
from torch import Tensor

from rewardsteer.core.lease import CacheLease
from rewardsteer.core.tokens import common_prefix_length
from rewardsteer.engine.device import Engine
from rewardsteer.engine.kv_pool import KVPool
from rewardsteer.engine.plan import StepPlan
from rewardsteer.engine.prefix_tree import ROOT, PrefixTree
from rewardsteer.engine.sequence import Sequence
from rewardsteer.engine.step import Step
from rewardsteer.engine.worker import ModelWorker
from rewardsteer.errors import InputError

FIRST_CAPACITY = 4096
HEADROOM = 64  # tokens that each running sequence must have room to generate before more work is let in


class ModelRunner(Protocol):
    """Computes steps of at most `max_tokens` tokens and `max_rows` outputs."""

    pool: KVPool
    max_tokens: int
    max_rows: int

    @property
    def path(self) -> str:
        """How it computes them, for people to read."""

    def run(self, step: Step) -> Tensor:
        """Write the step's keys and values, and return the logits of its outputs."""


class Scheduler(ModelWorker):
    """Continuous batching over a prefix tree.

    A running sequence pins the tip of its path. When it finishes, its search keeps that pin (*parks* it) until its next
    sequences have taken theirs: the beams that go on stay cached, and the lost ones become evictable.
    """

    def __init__(self, engine: Engine, runner: ModelRunner) -> None:
        super().__init__(engine)
        self.runner = runner
        self.tree = PrefixTree(self.runner.pool.long_after)
        self.limit = 0  # how far the pool may grow now
        self._share = 0  # of the budget; the limit is lower while the device is short of memory
        self._parked: dict[CacheLease, list[int]] = {}  # has every admitted search
        engine.add(self)

    @property
    def path(self) -> str:
        """How its steps are computed."""
        return self.runner.path

    @property
    def slot_bytes(self) -> int:
        """How much of the budget one token takes."""
        return self.runner.pool.slot_bytes

    @property
    def pool_bytes(self) -> int:
        """The size of its pool now."""
        return self.runner.pool.size

    @property
    def held(self) -> int:
        """How many slots live searches hold."""
        return self.tree.held

    def set_limit(self, slots: int) -> None:
        """Keep the pool within this many slots. One that is larger starts again empty."""
        self._share = slots
        self.runner.pool.limit_states(slots)
        self._shrink_to(slots)

    def release(self, lease: CacheLease) -> None:
        """Let a search's slots be evicted."""
        self.engine.post(lambda: self._drop_search(lease))
        super().release(lease)

    def abandon(self) -> None:
        """Drop all sequences and searches. The cache stays."""
        self._preempt_all()
        super().abandon()

    def close(self) -> None:
        """Let go of the model and its pool."""
        super().close()
        self.set_limit(0)
        self.engine.remove(self)
        del self.runner

    def step(self) -> None:
        """Admit what fits, run one step, and finish the sequences that it ends."""
        self._admit()
        if not self._running:
            return
        self._make_room()
        states = self.runner.pool.states
        plan = StepPlan(self.tree, states, self._fair_share(), self.runner.max_tokens, self.runner.max_rows)
        try:
            finished = self._run(plan)
        except Exception as error:
            self._undo(plan, error)
            return
        for sequence in finished:
            self._running.remove(sequence)
            self._parked[sequence.lease].append(sequence.tip)
            if states:
                states.anchor(sequence.tip)
            sequence.finish()

    @torch.inference_mode()
    def _run(self, plan: StepPlan) -> list[Sequence]:
        if not plan.step.tokens:
            return plan.read_out
        try:
            logits = self.runner.run(plan.step)
        except torch.OutOfMemoryError:
            if self.tree.capacity <= FIRST_CAPACITY:
                raise
        else:
            return plan.deliver(logits)
        # Something else has taken the memory that was left for activations, so start again with a smaller pool.
        self._shrink_to(self.tree.capacity // 2)
        return []

    def _admit(self) -> None:
        """Start waiting searches, oldest first. One that is already in goes on without queueing again."""
        waiting = sorted(self._waiting, key=lambda sequence: sequence.lease.number)
        self._waiting = []
        for lease, group in groupby(waiting, lambda sequence: sequence.lease):
            sequences = [sequence for sequence in group if self._fits_alone(sequence)]
            going_on = lease in self._parked and not any(sequence.preempted for sequence in sequences)
            full = self._waiting or (len(self._parked) >= self.runner.max_rows and self._running)
            if (full and not going_on) or not self._start(sequences, regardless=going_on or not self._running):
                self._waiting += sequences
            elif sequences:
                self._unpark(lease)
                self._parked[lease] = []

    def _fits_alone(self, sequence: Sequence) -> bool:
        needed = len(sequence.tokens) + sequence.to_generate
        if needed > self.limit:
            remedy = "free some of the device's memory" if self.limit < self._share else "raise the cache limit"
            advice = f"lower max_tokens, shorten the prompt or {remedy}"
            sequence.finish(
                InputError(f"A sequence of {needed:,} tokens cannot fit a cache of {self.limit:,}: {advice}.")
            )
        return needed <= self.limit

    def _start(self, sequences: list[Sequence], regardless: bool) -> bool:
        for index, sequence in enumerate(sequences):
            if index:  # Siblings share most of their path, and copying it beats walking the tree.
                sibling = sequences[index - 1]
                sequence.path = sibling.path[: common_prefix_length(sibling.tokens, sequence.tokens)]
                self.tree.pin(sequence.tip)
            self.tree.advance(sequence.path, sequence.tokens)
        wanted = sum(sequence.uncached + min(sequence.to_generate, HEADROOM) for sequence in self._running + sequences)
        if regardless or self.tree.held + wanted <= self.limit:
            self._running += sequences
            return True
        for sequence in sequences:
            self._let_go(sequence)
        return False

    def _make_room(self) -> None:
        """Grow the pool sooner than evict from it. At the limit, preempt until all sequences can advance."""
        for sequence in self._running:
            self.tree.advance(sequence.path, sequence.tokens)
        incoming = min(self.runner.max_tokens, sum(sequence.uncached for sequence in self._running))
        if incoming > self.tree.free and self.tree.capacity < self.limit:
            self._grow(min(self.limit, max(FIRST_CAPACITY, 2 * self.tree.capacity)))
        while self.tree.available < sum(sequence.uncached > 0 for sequence in self._running):
            self._preempt()

    def _grow(self, wanted: int) -> None:
        """Grow to `wanted` slots, or as far as the memory that is free now allows."""
        capacity = min(wanted, self.engine.slots_each())
        if capacity > self.tree.capacity and self.runner.pool.try_growing(capacity):
            self.tree.grow(capacity)
        if self.tree.capacity < wanted:
            self.limit = self.tree.capacity

    def _shrink_to(self, limit: int) -> None:
        if limit < self.tree.capacity:
            self._preempt_all()
            self.tree = PrefixTree(self.runner.pool.long_after)
            self.runner.pool.resize(0)
        self.limit = limit

    def _preempt(self) -> None:
        """The oldest running search is spared as long as possible, so it always gets to finish."""
        oldest = min((sequence.lease for sequence in self._running), key=lambda lease: lease.number)
        if others := [lease for lease in self._parked if lease is not oldest]:
            self._preempt_search(max(others, key=lambda lease: lease.number))
        elif self._parked[oldest]:
            self._unpark(oldest)
        else:
            self._preempt_sequence(self._running[-1])

    def _preempt_all(self) -> None:
        for lease in list(self._parked):
            self._preempt_search(lease)

    def _preempt_search(self, lease: CacheLease) -> None:
        for sequence in [sequence for sequence in self._running if sequence.lease is lease]:
            self._preempt_sequence(sequence)
        self._unpark(lease)
        self._parked.pop(lease, None)

    def _preempt_sequence(self, sequence: Sequence) -> None:
        self._remove(sequence)
        sequence.preempted = True
        self._waiting.append(sequence)

    def _drop_search(self, lease: CacheLease) -> None:
        self._preempt_search(lease)
        self._waiting = [sequence for sequence in self._waiting if sequence.lease is not lease]
        self.limit = self._share  # A shortage of memory may have passed.

    def _unpark(self, lease: CacheLease) -> None:
        while self._parked.get(lease):
            self.tree.unpin(self._parked[lease].pop())

    def _remove(self, sequence: Sequence) -> None:
        super()._remove(sequence)
        self._let_go(sequence)

    def _let_go(self, sequence: Sequence) -> None:
        self.tree.unpin(sequence.tip)
        del sequence.path[:]

    def _fair_share(self) -> list[Sequence]:
        """When there are more sequences than rows, searches get rows in turns, so that a wide one starves no other."""
        turns: defaultdict[CacheLease, count[int]] = defaultdict(count)
        rows = self.runner.max_rows
        if states := self.runner.pool.states:  # Each row has a state from before the step and one from after.
            rows = min(rows, max(1, states.capacity // 2))
        return sorted(self._running, key=lambda sequence: next(turns[sequence.lease]))[:rows]

    def _undo(self, plan: StepPlan, error: Exception) -> None:
        """Fail a step's sequences, and let nobody find its slots."""
        self._fail(plan.sequences, error)
        for slot in reversed(plan.step.writes):
            if slot != ROOT:
                self.tree.forget(slot)
