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
from rewardsteer.errors import InputError

FIRST_CAPACITY = 4096
HEADROOM = 64  # tokens that each running sequence must have room to generate before more work is let in


class ModelRunner(Protocol):
    pool: KVPool
    max_tokens: int
    max_rows: int

    def run(self, step: Step) -> Tensor:
        """Write the step's keys and values, and return the logits of its outputs."""


class Scheduler:
    """Continuous batching over a prefix tree.

    A running sequence pins the tip of its path. When it finishes, its search keeps that pin (*parks* it) until its next
    sequences have taken theirs: the beams that go on stay cached, and the lost ones become evictable.
    Only `submit` and `release` may be called from outside the engine thread.
    """

    def __init__(self, engine: Engine, runner: ModelRunner) -> None:
        self.engine, self.runner = engine, runner
        self.tree = PrefixTree()
        self.limit = 0
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []
        self._parked: dict[CacheLease, list[int]] = {}  # has every admitted search
        self._stepping = False
        engine.add(self)

    @property
    def slot_bytes(self) -> int:
        return self.runner.pool.slot_bytes

    @property
    def pool_bytes(self) -> int:
        return self.tree.capacity * self.slot_bytes

    @property
    def held(self) -> int:
        return self.tree.held

    def set_limit(self, slots: int) -> None:
        if slots < self.limit:
            for lease in list(self._parked):
                self._preempt_search(lease)
        if slots < self.tree.capacity:
            self.tree = PrefixTree()
            self.runner.pool.resize(0)
        self.limit = slots

    def submit(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.lease.releases.add(self.release)
        self.engine.post(lambda: self._receive(sequences))

    def release(self, lease: CacheLease) -> None:
        self.engine.post(lambda: self._drop_search(lease))
        self.engine.rest()

    def _receive(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences
        if not self._stepping:
            self._stepping = True
            self.engine.post(self._tick)

    def _tick(self) -> None:
        try:
            self.step()
        except Exception as error:  # Say so to everyone who waits, or they would wait for ever.
            for sequence in self._running + self._waiting:
                self._remove(sequence)
                sequence.finish(error)
        self._stepping = bool(self._running or self._waiting)
        if self._stepping:
            self.engine.post(self._tick)

    def step(self) -> None:
        for sequence in [sequence for sequence in self._running + self._waiting if sequence.done.cancelled()]:
            self._remove(sequence)
        self._admit()
        if not self._running:
            return
        self._make_room()
        plan = StepPlan(self.tree, self._fair_share(), self.runner.max_tokens, self.runner.max_rows)
        try:
            with torch.inference_mode():
                finished = plan.deliver(self.runner.run(plan.step)) if plan.step.tokens else plan.read_out
        except Exception as error:
            self._undo(plan, error)
            return
        for sequence in finished:
            self._running.remove(sequence)
            self._parked[sequence.lease].append(sequence.tip)
            sequence.finish()

    def _admit(self) -> None:
        """Start waiting searches, oldest first. One that is already in goes on without queueing again."""
        waiting, self._waiting = sorted(self._waiting, key=lambda sequence: sequence.lease.number), []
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
            advice = "lower max_tokens, shorten the prompt or raise the cache limit"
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
        """Grow the pool before live work crowds out the cache; at the limit, preempt until all can advance."""
        for sequence in self._running:
            self.tree.advance(sequence.path, sequence.tokens)
        wanted = self.tree.held + min(self.runner.max_tokens, sum(sequence.uncached for sequence in self._running))
        if wanted > 0.75 * self.tree.capacity and self.tree.capacity < self.limit:
            capacity = min(self.limit, max(FIRST_CAPACITY, 2 * wanted))
            self.runner.pool.resize(capacity)
            self.tree.grow(capacity)
        while self.tree.available < sum(sequence.uncached > 0 for sequence in self._running):
            self._preempt()

    def _preempt(self) -> None:
        """The oldest running search is spared as long as possible, so it always gets to finish."""
        oldest = min((sequence.lease for sequence in self._running), key=lambda lease: lease.number)
        if others := [lease for lease in self._parked if lease is not oldest]:
            self._preempt_search(max(others, key=lambda lease: lease.number))
        elif self._parked[oldest]:
            self._unpark(oldest)
        else:
            self._preempt_sequence(self._running[-1])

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

    def _unpark(self, lease: CacheLease) -> None:
        while self._parked.get(lease):
            self.tree.unpin(self._parked[lease].pop())

    def _remove(self, sequence: Sequence) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        self._let_go(sequence)

    def _let_go(self, sequence: Sequence) -> None:
        self.tree.unpin(sequence.tip)
        del sequence.path[:]

    def _fair_share(self) -> list[Sequence]:
        """When there are more sequences than rows, searches get rows in turns, so that a wide one starves no other."""
        turns: defaultdict[CacheLease, count[int]] = defaultdict(count)
        return sorted(self._running, key=lambda sequence: next(turns[sequence.lease]))[: self.runner.max_rows]

    def _undo(self, plan: StepPlan, error: Exception) -> None:
        """Nobody may find the slots of a failed step."""
        for sequence in plan.sequences:
            self._remove(sequence)
            sequence.finish(error)
        for slot in reversed(plan.step.writes):
            if slot != ROOT:
                self.tree.forget(slot)
