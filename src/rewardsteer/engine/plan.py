"""Fills one step from the running sequences, and hands its outputs back to them."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from rewardsteer.engine.continuation import GivenSequence, logprobs_of
from rewardsteer.engine.prefix_tree import ROOT, PrefixTree
from rewardsteer.engine.sampler import choose
from rewardsteer.engine.sequence import Sequence
from rewardsteer.engine.state_cache import StateCache
from rewardsteer.engine.step import Step


class Lookup(NamedTuple):
    """A given token whose log-probability the step yields."""

    sequence: GivenSequence
    slot: int  # of the token before it
    token: int


class StepPlan:
    """One step, and the sequences that depend on it.

    Decoding rows go first and longer runs share what is left, in chunks. Tokens enter the tree as they are planned,
    so a prefix that several sequences bring to the same step is computed once.
    """

    def __init__(
        self, tree: PrefixTree, states: StateCache | None, sequences: list[Sequence], max_tokens: int, max_rows: int
    ) -> None:
        """There may be at most `max_rows` sequences."""
        self.step = Step()
        self.sequences: list[Sequence] = []
        self._tree = tree
        self._states = states
        self._max_tokens = max_tokens
        self._spare_rows = max_rows - len(sequences)
        self._place_of: dict[int, int] = {}  # slot -> its token's place in the step
        self._ready: list[Sequence] = []  # those that reach their last token
        self._lookups: list[Lookup] = []
        for sequence in sorted(sequences, key=_tokens_to_compute):
            if len(self.step.tokens) == max_tokens:
                break
            self._add(sequence)
        self._row_of = {slot: row for row, slot in enumerate(dict.fromkeys(slot for _, slot, _ in self._lookups))}
        self.step.outputs += [self._place_of[slot] for slot in self._row_of]

    def deliver(self, logits: Tensor) -> list[Sequence]:
        """Hand the step's logits to their sequences, and return those that are done."""
        if self._lookups:
            self._look_up(logits[len(self._ready) :])
        return self._advance(logits[: len(self._ready)]) + self.read_out

    @property
    def read_out(self) -> list[Sequence]:
        """The given sequences that have all their values."""
        return [sequence for sequence in self.sequences if isinstance(sequence, GivenSequence) and not sequence.unread]

    def _add(self, sequence: Sequence) -> None:
        self.sequences.append(sequence)
        self._tree.advance(sequence.path, sequence.tokens)
        if isinstance(sequence, GivenSequence):
            self._add_given(sequence)
        elif slots := self._compute(sequence, len(sequence.tokens) - 1, 1):
            self.step.outputs.append(self._place_of[slots[0]])
            self._ready.append(sequence)

    def _add_given(self, sequence: GivenSequence) -> None:
        for slot in sequence.path[len(sequence.tokens) - sequence.unread :]:
            if (value := self._tree.logprobs[slot].get(sequence.given[len(sequence.values)])) is None:
                break
            sequence.values.append(value)
        slots = self._compute(sequence, len(sequence.tokens) - sequence.unread, 1 + self._spare_rows)
        self._spare_rows -= len(slots) - 1
        tokens = sequence.given[len(sequence.values) :]
        self._lookups += [Lookup(sequence, slot, token) for slot, token in zip(slots, tokens, strict=False)]

    def _compute(self, sequence: Sequence, wanted: int, rows: int) -> list[int]:
        """Add a run towards the outputs of up to `rows` tokens from position `wanted`. Gives the slots reached."""
        path = sequence.path
        cached = len(path)
        start = min(wanted, cached)
        while start < cached and path[start] in self._place_of:
            start += 1
        stop = min(len(sequence.tokens), wanted + rows, cached + self._tree.available)
        if start < stop:
            start = self._resume_point(sequence, start)
            stop = min(stop, start + self._max_tokens - len(self.step.tokens))
            new = self._tree.extend(path, sequence.tokens, stop)
            first = len(self.step.tokens)
            self._place_of.update(zip(path[start:stop], range(first, first + stop - start), strict=True))
            # The cache has no logits, so a cached token whose output is wanted is computed again, into scratch.
            writes = [ROOT] * (stop - start - len(new)) + new
            is_long = len(sequence.tokens) > self._tree.long_after
            self.step.add(sequence.tokens[start:stop], writes, np.array(path, dtype=np.int32)[:stop], is_long)
            sequence.computed += stop - start
            if not sequence.generated and stop == len(sequence.tokens):
                self.step.anchors.add(sequence.tip)
        return path[wanted:stop].tolist()

    def _resume_point(self, sequence: Sequence, start: int) -> int:
        """Where a run must begin, to reach position `start`. Recurrent layers go back to their nearest state."""
        if self._states is None:
            return start
        if start and not sequence.generated:  # It forks here, and others may.
            self.step.anchors.add(sequence.path[start - 1])
        while start and sequence.path[start - 1] not in self._states and sequence.path[start - 1] not in self._place_of:
            start -= 1
        return start

    def _advance(self, logits: Tensor) -> list[Sequence]:
        """A policy's sequences get a token, and a classifier's get their logits."""
        if self._ready and self._ready[0].decoding:
            chosen = zip(self._ready, choose(logits, self._ready), strict=True)
            return [sequence for sequence, token in chosen if sequence.append(token) or sequence.append_forced()]
        for sequence, row in zip(self._ready, logits.tolist(), strict=True):
            sequence.logits = row
        return self._ready

    def _look_up(self, logits: Tensor) -> None:
        rows = [self._row_of[lookup.slot] for lookup in self._lookups]
        values = logprobs_of(logits, rows, [lookup.token for lookup in self._lookups])
        for (sequence, slot, token), value in zip(self._lookups, values, strict=True):
            sequence.values.append(value)
            self._tree.logprobs[slot][token] = value


def _tokens_to_compute(sequence: Sequence) -> int:
    return max(sequence.uncached, sequence.unread) if isinstance(sequence, GivenSequence) else sequence.uncached
