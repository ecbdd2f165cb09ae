"""Which pool slot holds which token."""

import sys
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterable

ROOT = 0  # Also the scratch slot: it takes the writes that must not be kept.


class PrefixTree:
    """A trie with one node for each slot.

    A node is *held* while it is pinned or has a held child, and *idle* otherwise. Nodes turn idle from the tip
    of a branch upwards, so the oldest idle node is always a leaf and can be evicted.

    Texts of more than `long_after` tokens are kept on branches of their own.
    """

    def __init__(self, long_after: int = sys.maxsize) -> None:
        self.long_after = long_after
        self._children: dict[tuple[int, int], int] = {}
        self._edges = [(ROOT, -1)]  # slot -> (parent, token)
        self._holds = [0]
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._free: list[int] = []
        # slot -> token -> the log-probability that it follows, for those that have been read
        self.logprobs: defaultdict[int, dict[int, float]] = defaultdict(dict)

    @property
    def capacity(self) -> int:
        """How many slots there are, beside the root."""
        return len(self._edges) - 1

    @property
    def free(self) -> int:
        """How many slots hold no token."""
        return len(self._free)

    @property
    def available(self) -> int:
        """How many slots are free or can be evicted."""
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        """How many slots cannot be evicted."""
        return self.capacity - self.available

    def grow(self, capacity: int) -> None:
        """Add free slots, up to `capacity` in all."""
        added = capacity - self.capacity
        self._free[:0] = range(capacity, self.capacity, -1)
        self._edges += [(ROOT, -1)] * added
        self._holds += [0] * added

    def follow(self, slot: int, tokens: Iterable[int]) -> list[int]:
        """The slots of as many of `tokens` as are cached after `slot`."""
        path = []
        for token in tokens:
            slot = self._children.get((slot, token), ROOT)
            if slot == ROOT:
                break
            path.append(slot)
        return path

    def advance(self, path: "array[int]", tokens: list[int]) -> None:
        """Lengthen `path`, the slots of the first of `tokens`, as far as the cache goes. Its pin moves with its tip."""
        if path and self._edges[path[0]][1] != self._keys(tokens, 0, 1)[0]:  # The text has become a long one.
            self.unpin(path[-1])
            del path[:]
        tip = path[-1] if path else ROOT
        if cached := self.follow(tip, self._keys(tokens, len(path), len(tokens))):
            self.pin(cached[-1])
            self.unpin(tip)
            path.extend(cached)

    def extend(self, path: "array[int]", tokens: list[int], stop: int) -> list[int]:
        """Lengthen an advanced `path` with new slots for `tokens` up to `stop`, and give them. Its pin moves too."""
        tip = path[-1] if path else ROOT
        new = []
        for key in self._keys(tokens, len(path), stop):
            if not self._free:
                self.forget(next(iter(self._idle)))
            slot = self._free.pop()
            self._edges[slot] = (tip, key)
            self._holds[slot] = 1
            self._children[tip, key] = slot
            tip = slot
            new.append(slot)
        path.extend(new)
        return new

    def forget(self, slot: int) -> None:
        """Free an idle leaf."""
        del self._idle[slot], self._children[self._edges[slot]]
        self.logprobs.pop(slot, None)
        self._free.append(slot)

    def pin(self, slot: int) -> None:
        """Keep a slot and all those above it from eviction."""
        while slot != ROOT:
            self._holds[slot] += 1
            if self._holds[slot] > 1:
                return
            del self._idle[slot]
            slot = self._edges[slot][0]

    def unpin(self, slot: int) -> None:
        """Undo one `pin`."""
        while slot != ROOT:
            self._holds[slot] -= 1
            if self._holds[slot]:
                return
            self._idle[slot] = None
            slot = self._edges[slot][0]

    def _keys(self, tokens: list[int], start: int, stop: int) -> list[int]:
        """The labels of a text's edges: its tokens, but for a long text's first, which is made negative."""
        keys = tokens[start:stop]
        if start == 0 and keys and len(tokens) > self.long_after:
            keys[0] = ~keys[0]
        return keys
