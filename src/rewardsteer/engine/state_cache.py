"""The states of a model's recurrent layers, kept after some of the pool's slots."""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from rewardsteer.engine.step import Step

INTERVAL = 256  # A fork never computes more tokens than this again, while the states fit.

State = dict[int, list[Tensor]]  # by layer, each tensor with a first dimension of 1


class Segment(NamedTuple):
    """Consecutive tokens of a step, which lead from the state `before` to the state `after`."""

    first: int
    before: State
    after: State


class SegmentBatch(NamedTuple):
    """Segments of one size, which a layer takes in one call."""

    places: Tensor  # [segments, size], among the step's tokens
    segments: list[Segment]


class StateCache:
    """States by the slot of the last token that they have read. The least recently used go first.

    A state is large, so one that a step continues from is dropped, unless it is an *anchor*: the end of a prompt or of
    a finished sequence, a point where sequences fork, or a multiple of `INTERVAL` tokens.
    """

    def __init__(self, initial: State, device: torch.device) -> None:
        self.state_bytes = sum(tensor.nbytes for tensors in initial.values() for tensor in tensors)
        self.capacity = sys.maxsize
        self.batches: list[SegmentBatch] = []  # of the running step, each after those whose states it needs
        self._initial = initial
        self._device = device
        self._states: OrderedDict[int, State] = OrderedDict()
        self._anchors: set[int] = set()

    def __contains__(self, slot: int) -> bool:
        return slot in self._states

    @property
    def size(self) -> int:
        """The bytes that the states take now."""
        return len(self._states) * self.state_bytes

    def anchor(self, slot: int) -> None:
        """Keep the state after `slot`, if there is one, when steps continue from it."""
        if slot in self._states:
            self._anchors.add(slot)

    def set_capacity(self, capacity: int) -> None:
        """Keep at most that many states."""
        self.capacity = capacity
        self._evict()

    def forget_beyond(self, last_slot: int) -> None:
        """Drop the states of slots that the pool no longer has."""
        for slot in [slot for slot in self._states if slot > last_slot]:
            self._forget(slot)

    @contextmanager
    def stepping(self, step: Step) -> Iterator[None]:
        """Set `batches` for the layers to follow, and keep the new states if the step succeeds.

        Each run must start a text, or follow a slot that has a state or that an earlier run computes.
        """
        for slot in step.writes:
            self._forget(slot)
        sources = {int(path[-size - 1]) for _, size, path in step.runs if len(path) > size}
        anchors = step.anchors | (sources - self._states.keys())
        anchors |= {int(slot) for _, size, path in step.runs for slot in _at_intervals(path.tolist(), size)}
        made = self._cut(step, anchors)
        try:
            yield
        finally:
            self.batches = []
        self._keep(made, sources, anchors, [int(run.path[-1]) for run in step.runs])

    def _cut(self, step: Step, anchors: set[int]) -> dict[int, State]:
        """Cut the runs into batches of segments, and give the states that those will fill, by slot."""
        made: dict[int, State] = {}
        depths: dict[int, int] = {}  # how many of this step's segments lead to a slot
        groups: defaultdict[tuple[int, int], list[Segment]] = defaultdict(list)
        for first, size, path in step.runs:
            source = int(path[-size - 1]) if len(path) > size else None
            before = self._initial if source is None else made[source] if source in made else self._states[source]
            depth = 0 if source is None else depths.get(source, 0)
            start = 0
            for end, slot in enumerate(path[-size:].tolist(), 1):
                if end == size or slot in anchors:
                    made[slot] = {}
                    groups[depth, end - start].append(Segment(first + start, before, made[slot]))
                    before = made[slot]
                    depth = depths[slot] = depth + 1
                    start = end
        self.batches = [self._batch(groups[key], size=key[1]) for key in sorted(groups)]
        return made

    def _batch(self, segments: list[Segment], size: int) -> SegmentBatch:
        places = torch.tensor([segment.first for segment in segments])[:, None] + torch.arange(size)
        return SegmentBatch(places.to(self._device), segments)

    def _keep(self, made: dict[int, State], sources: set[int], anchors: set[int], ends: list[int]) -> None:
        self._states.update(made)
        self._anchors |= anchors & self._states.keys()
        for slot in sources - self._anchors - made.keys():
            self._forget(slot)
        for slot in [*(sources & self._anchors), *made, *ends]:  # The ends are needed soonest, so they go last.
            self._states.move_to_end(slot)
        self._evict()

    def _evict(self) -> None:
        while len(self._states) > self.capacity:
            self._forget(next(iter(self._states)))

    def _forget(self, slot: int) -> None:
        self._states.pop(slot, None)
        self._anchors.discard(slot)


def _at_intervals(path: list[int], size: int) -> list[int]:
    """Those of the path's last `size` slots that end a multiple of `INTERVAL` tokens."""
    return path[INTERVAL - 1 :: INTERVAL][(len(path) - size) // INTERVAL :]
