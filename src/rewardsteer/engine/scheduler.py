"""Decides what goes into each step of one model, and who keeps their slots when the pool is full."""

from collections import defaultdict
from itertools import count, groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rewardsteer.engine.device import Engine
from rewardsteer.engine.job import Job
from rewardsteer.engine.pool import Pool
from rewardsteer.engine.sampling import choose
from rewardsteer.engine.step import Step
from rewardsteer.engine.tree import ROOT, PrefixTree
from rewardsteer.errors import InputError
from rewardsteer.work import Ticket, common_prefix_length

FIRST_CAPACITY = 4096
HEADROOM = 64  # tokens that each running job must have room to generate before more work is let in


class Runner(Protocol):
    pool: Pool
    max_tokens: int
    max_rows: int

    def run(self, step: Step) -> Tensor:
        """Write the step's keys and values, and return the logits of its outputs."""


class Scheduler:
    """Continuous batching over a prefix tree.

    A running job pins the tip of its path. When it finishes, its search keeps that pin (*parks* it) until its next
    jobs have taken theirs: the beams that go on stay cached, and the lost ones become evictable.
    Only `submit` and `release` may be called from outside the engine thread.
    """

    def __init__(self, engine: Engine, runner: Runner) -> None:
        self.engine, self.runner = engine, runner
        self.tree = PrefixTree()
        self.limit = 0
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._parked: dict[Ticket, list[int]] = {}  # has every admitted search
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
            for ticket in list(self._parked):
                self._preempt_search(ticket)
        if slots < self.tree.capacity:
            self.tree = PrefixTree()
            self.runner.pool.resize(0)
        self.limit = slots

    def submit(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.ticket.releases.add(self.release)
        self.engine.post(lambda: self._receive(jobs))

    def release(self, ticket: Ticket) -> None:
        self.engine.post(lambda: self._drop_search(ticket))
        self.engine.rest()

    def _receive(self, jobs: list[Job]) -> None:
        self._waiting += jobs
        if not self._stepping:
            self._stepping = True
            self.engine.post(self._tick)

    def _tick(self) -> None:
        try:
            self.step()
        except Exception as error:  # Say so to everyone who waits, or they would wait for ever.
            for job in self._running + self._waiting:
                self._remove(job)
                job.finish(error)
        self._stepping = bool(self._running or self._waiting)
        if self._stepping:
            self.engine.post(self._tick)

    def step(self) -> None:
        for job in [job for job in self._running + self._waiting if job.done.cancelled()]:
            self._remove(job)
        self._admit()
        if not self._running:
            return
        self._make_room()
        step, planned, ready = self._plan()
        try:
            with torch.inference_mode():
                finished = self._deliver(self.runner.run(step), ready)
        except Exception as error:
            self._undo(step, planned, error)
            return
        for job in finished:
            self._running.remove(job)
            self._parked[job.ticket].append(job.tip)
            job.finish()

    def _admit(self) -> None:
        """Start waiting searches, oldest first. One that is already in goes on without queueing again."""
        waiting, self._waiting = sorted(self._waiting, key=lambda job: job.ticket.number), []
        for ticket, group in groupby(waiting, lambda job: job.ticket):
            jobs = [job for job in group if self._fits_alone(job)]
            going_on = ticket in self._parked and not any(job.preempted for job in jobs)
            full = self._waiting or (len(self._parked) >= self.runner.max_rows and self._running)
            if (full and not going_on) or not self._start(jobs, regardless=going_on or not self._running):
                self._waiting += jobs
            elif jobs:
                self._unpark(ticket)
                self._parked[ticket] = []

    def _fits_alone(self, job: Job) -> bool:
        needed = len(job.tokens) + job.to_generate
        if needed > self.limit:
            advice = "lower max_tokens, shorten the prompt or raise the cache limit"
            job.finish(InputError(f"A sequence of {needed:,} tokens cannot fit a cache of {self.limit:,}: {advice}."))
        return needed <= self.limit

    def _start(self, jobs: list[Job], regardless: bool) -> bool:
        for index, job in enumerate(jobs):
            if index:  # Siblings share most of their path, and copying it beats walking the tree.
                sibling = jobs[index - 1]
                job.path = sibling.path[: common_prefix_length(sibling.tokens, job.tokens)]
                self.tree.pin(job.tip)
            self._follow(job)
        wanted = sum(job.uncached + min(job.to_generate, HEADROOM) for job in self._running + jobs)
        if regardless or self.tree.held + wanted <= self.limit:
            self._running += jobs
            return True
        for job in jobs:
            self._let_go(job)
        return False

    def _follow(self, job: Job) -> None:
        if cached := self.tree.follow(job.tip, job.tokens[len(job.path) :]):
            self.tree.pin(cached[-1])
            self.tree.unpin(job.tip)
            job.path.extend(cached)

    def _make_room(self) -> None:
        """Grow the pool before live work crowds out the cache; at the limit, preempt until every job can advance."""
        for job in self._running:
            self._follow(job)
        wanted = self.tree.held + min(self.runner.max_tokens, sum(job.uncached for job in self._running))
        if wanted > 0.75 * self.tree.capacity and self.tree.capacity < self.limit:
            capacity = min(self.limit, max(FIRST_CAPACITY, 2 * wanted))
            self.runner.pool.resize(capacity)
            self.tree.grow(capacity)
        while self.tree.available < sum(job.uncached > 0 for job in self._running):
            self._preempt()

    def _preempt(self) -> None:
        """The oldest running search is spared as long as possible, so it always gets to finish."""
        oldest = min((job.ticket for job in self._running), key=lambda ticket: ticket.number)
        if others := [ticket for ticket in self._parked if ticket is not oldest]:
            self._preempt_search(max(others, key=lambda ticket: ticket.number))
        elif self._parked[oldest]:
            self._unpark(oldest)
        else:
            self._preempt_job(self._running[-1])

    def _preempt_search(self, ticket: Ticket) -> None:
        for job in [job for job in self._running if job.ticket is ticket]:
            self._preempt_job(job)
        self._unpark(ticket)
        self._parked.pop(ticket, None)

    def _preempt_job(self, job: Job) -> None:
        self._remove(job)
        job.preempted = True
        self._waiting.append(job)

    def _drop_search(self, ticket: Ticket) -> None:
        self._preempt_search(ticket)
        self._waiting = [job for job in self._waiting if job.ticket is not ticket]

    def _unpark(self, ticket: Ticket) -> None:
        while self._parked.get(ticket):
            self.tree.unpin(self._parked[ticket].pop())

    def _remove(self, job: Job) -> None:
        (self._running if job in self._running else self._waiting).remove(job)
        self._let_go(job)

    def _let_go(self, job: Job) -> None:
        self.tree.unpin(job.tip)
        del job.path[:]

    def _plan(self) -> tuple[Step, list[Job], list[Job]]:
        """The step, the jobs that depend on it, and those of them that reach their last token.

        Decoding rows go first and prompts share what is left, in chunks. Tokens enter the tree as they are planned,
        so a prefix that several jobs bring to the same step is computed once.
        """
        step, planned, ready = Step(), [], []
        index_of: dict[int, int] = {}  # slot -> its token's place in the step
        for job in sorted(self._fair_share(), key=lambda job: job.uncached):
            room = self.runner.max_tokens - len(step.tokens)
            if not room:
                break
            planned.append(job)
            self._follow(job)
            if job.uncached:
                tokens = job.tokens[len(job.path) :][: min(room, self.tree.available)]
                writes = slots = self.tree.extend(job.tip, tokens)
                job.path.extend(slots)
            elif job.tip not in index_of:  # A full hit has no logits: compute its last token again, into scratch.
                tokens, writes, slots = job.tokens[-1:], [ROOT], [job.tip]
            else:
                tokens = []
            if tokens:
                index_of.update(zip(slots, range(len(step.tokens), len(step.tokens) + len(tokens)), strict=True))
                step.add(tokens, writes, np.array(job.path, dtype=np.int32))
                job.computed += len(tokens)
            if not job.uncached:
                step.outputs.append(index_of[job.tip])
                ready.append(job)
        return step, planned, ready

    def _fair_share(self) -> list[Job]:
        """When there are more jobs than rows, searches get rows in turns, so that a wide one starves no other."""
        turns: defaultdict[Ticket, count[int]] = defaultdict(count)
        return sorted(self._running, key=lambda job: next(turns[job.ticket]))[: self.runner.max_rows]

    def _deliver(self, logits: Tensor, ready: list[Job]) -> list[Job]:
        """Hand the logits to their jobs, and return those that are done. A model's jobs are all of one kind."""
        if ready and ready[0].decoding:
            return [job for job, token in zip(ready, choose(logits, ready), strict=True) if job.append(token)]
        for job, row in zip(ready, logits.tolist(), strict=True):
            job.logits = row
        return ready

    def _undo(self, step: Step, planned: list[Job], error: Exception) -> None:
        """Nobody may find the slots of a failed step."""
        for job in planned:
            self._remove(job)
            job.finish(error)
        for slot in reversed(step.writes):
            if slot != ROOT:
                self.tree.forget(slot)
