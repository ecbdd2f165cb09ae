"""Attention that reads keys and values where they lie in the pool.

Each token has its own list of slots. A task is a *tile* of neighbouring tokens, which go through their contexts a
chunk at a time, side by side, so a prefix that they share comes from memory once. With few tokens, a task takes only
some of the key heads. Each token and head has a *state*: its weighted values, their weights' total, and the highest
score so far. Its sums have one order, so a token's result does not depend on what shares its step.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from rewardsteer.engine.cpu.compiling import Team, compiled, lanes
from rewardsteer.engine.cpu.language import FLOAT, INT, INT32, Value, Variable, loop, when
from rewardsteer.engine.cpu.multiplier import CACHE_LINE
from rewardsteer.engine.cpu.vectors import LOG2_E, Vectors

CHUNK = 64  # keys
LARGEST_TILE = 8  # tokens
UNSEEN = -1e30  # the score of a key that is not there
WIDE_SLOT = 2048  # bytes of keys, from which the processor's own prefetcher does better than ours


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    size: int
    scale: float
    softcap: float | None
    has_sinks: bool


class Strided(NamedTuple):
    """A tensor of heads and tokens, with its strides in elements."""

    address: Value
    head_stride: Value
    token_stride: Value

    def at(self, token: Value, head: Value, item: int) -> Value:
        """The address of one head of one token, for elements of `item` bytes."""
        return self.address + (head * self.head_stride + token * self.token_stride) * item


@functools.cache
def attention_kernel(shape: Shape) -> Callable[..., None]:
    """The kernel that stores a step's keys and values, and then attends."""

    def kernel(
        team: Team,
        q: Value, q_head: Value, q_token: Value,
        k: Value, k_head: Value, k_token: Value,
        v: Value, v_head: Value, v_token: Value,
        out: Value, cells: Value, plan: Value, sinks: Value,
        tokens: Value, tile: Value, parts: Value, window: Value,
    ) -> None:  # fmt: skip
        writer = _Writer(team, shape, cells, plan, window)
        with team.share(tokens) as token:
            writer.store(token, Strided(k, k_head, k_token), Strided(v, v_head, v_token))
        tiles = (tokens + tile - 1) / tile
        with team.share(tiles * parts) as task:
            first = (tiles - 1 - task / parts) * tile  # A prompt's last tokens take longest, so they start first.
            own = Span(first, (first + tile).at_most(tokens))
            kv_heads = Span(task % parts * shape.kv_heads / parts, (task % parts + 1) * shape.kv_heads / parts)
            writer.begin(own, kv_heads, Strided(q, q_head, q_token), sinks)
            writer.attend(own, kv_heads)
            writer.finish(own, kv_heads, out)

    return compiled(kernel)


class Span(NamedTuple):
    """A range that is known only when the kernel runs."""

    start: Value
    stop: Value


class _Writer:
    """The plan has three numbers for each token: the slot that it writes, where its slots start, and their count."""

    def __init__(self, team: Team, shape: Shape, cells: Value, plan: Value, window: Value) -> None:
        self._team = team
        self._shape = shape
        self._vectors = Vectors(team, shape.dtype)
        self._cells = cells
        self._plan = plan
        self._window = window
        self._group = shape.heads // shape.kv_heads
        self._pairs = shape.size // (2 * lanes())
        self._members = max(count for count in (1, 2, 3, 4) if self._group % count == 0)  # heads that go together
        self._breadth = lanes() // 4  # vectors that each of them keeps in registers
        self._head_bytes = shape.size * self._vectors.item
        self._state_bytes = 4 * (shape.size + 2 * lanes())
        self._weights = team.scratch(4 * CHUNK * self._members)
        self._queries = team.scratch(LARGEST_TILE * shape.heads * 4 * shape.size)
        self._states = team.scratch(LARGEST_TILE * shape.heads * self._state_bytes)

    def store(self, token: Value, k: Strided, v: Strided) -> None:
        vectors = self._vectors
        kv_heads = self._shape.kv_heads
        with loop(0, self._team.whole(kv_heads)) as head:
            for side, tensor in enumerate((k, v)):
                source = tensor.at(token, head, vectors.item)
                cell = self._cell(self._entry(token * 3), head + side * kv_heads)
                for offset in range(0, self._head_bytes, vectors.bytes):
                    (cell + offset).store((source + offset).load(vectors.kind))

    def begin(self, tokens: Span, kv_heads: Span, q: Strided, sinks: Value) -> None:
        """A sink is a first key with no value. Its weight of one is spread over the lanes, as every total is."""
        vectors = self._vectors
        with loop(*tokens) as token, loop(kv_heads.start * self._group, kv_heads.stop * self._group) as head:
            source = q.at(token, head, vectors.item)
            query = self._query(token, head)
            state = self._state(token, head)
            for index, part in enumerate(self._operands(source)):
                (query + index * vectors.bytes).store(part)
            firsts = [vectors.constant(first) for first in [0.0] * (2 * self._pairs + 1) + [UNSEEN]]
            if self._shape.has_sinks:
                firsts[-2] = vectors.constant(1 / vectors.lanes)
                firsts[-1] = vectors.spread((sinks + head * 4).load(FLOAT) * LOG2_E)
            for index, first in enumerate(firsts):
                (state + index * vectors.bytes).store(first)

    def attend(self, tokens: Span, kv_heads: Span) -> None:
        longest, last_read = (Variable(self._team.whole(0)) for _ in range(2))
        with loop(*tokens) as token:
            longest.value = longest.value.at_least(self._context(token)[1])
        # Wide slots are read for all of a token's heads at once, and narrow ones head by head for all tokens.
        is_wide = self._shape.kv_heads * self._head_bytes >= WIDE_SLOT
        outer, inner = (tokens, kv_heads) if is_wide else (kv_heads, tokens)
        with loop(0, longest.value, CHUNK) as start, loop(*outer) as first, loop(*inner) as second:
            token, kv_head = (first, second) if is_wide else (second, first)
            slots, length = self._context(token)
            with when(start < length):
                slots += start
                left = length - start
                # If the chunk is the one just read, it is in the cache, and what follows it has been fetched.
                cell = self._cell(self._entry(slots), kv_heads.start if is_wide else kv_head)
                is_new = (cell - last_read.value).equals(0).apply("xor", 1)
                last_read.value = cell
                if is_wide:
                    self._stream_in(is_new, slots, left, kv_heads)
                with loop(kv_head * self._group, (kv_head + 1) * self._group, self._members) as head:
                    heads = [head + member for member in range(self._members)]
                    states = [self._state(token, each) for each in heads]
                    peaks = self._score(slots, left, kv_head, [self._query(token, each) for each in heads])
                    decays = self._weigh(left.at_most(CHUNK), states, peaks)
                    wanted = is_new.apply("and_", (head % self._group).equals(0))
                    fetch = functools.partial(self._prefetch, wanted, slots, left, kv_head, kv_heads)
                    self._add_values(slots, left, kv_head, states, decays, None if is_wide else fetch)

    def finish(self, tokens: Span, kv_heads: Span, out: Value) -> None:
        vectors = self._vectors
        with loop(*tokens) as token, loop(kv_heads.start * self._group, kv_heads.stop * self._group) as head:
            state = self._state(token, head)
            row = out + (token * self._shape.heads + head) * self._head_bytes
            scale = vectors.constant(1.0) / vectors.across(self._part(state, 2 * self._pairs))
            for pair in range(self._pairs):
                vectors.write(
                    row + pair * vectors.pair_bytes, [self._part(state, 2 * pair + i) * scale for i in (0, 1)]
                )

    def _score(self, slots: Value, left: Value, kv_head: Value, queries: list[Value]) -> list[Value]:
        """Put a chunk's scores, as powers of two, in `_weights`, and return each query's highest."""
        vectors = self._vectors
        width = vectors.lanes
        peaks = [Variable(vectors.constant(UNSEEN)) for _ in queries]
        with loop(0, left.at_most(CHUNK), width) as start:
            keys = [self._cell(self._entry(slots + (start + lane).at_most(left - 1)), kv_head) for lane in range(width)]
            folded = [self._products(queries, keys[at : at + self._breadth]) for at in range(0, width, self._breadth)]
            real = vectors.constant(list(map(float, range(width)))) < vectors.spread(
                (left - start).cast("sitofp", FLOAT)
            )
            for member, (peak, parts) in enumerate(zip(peaks, zip(*folded, strict=True), strict=True)):
                scores = real.choose(self._capped(vectors.fold(parts) * (self._shape.scale * LOG2_E)), UNSEEN)
                self._weight(member, start).store(scores)
                peak.value = peak.value.at_least(scores)
        return [vectors.across(peak.value, Value.at_least) for peak in peaks]

    def _operands(self, head: Value) -> list[Value]:
        """A query or a key, as the processor multiplies it: in bfloat16 if it can."""
        vectors = self._vectors
        pairs = [head + pair * vectors.pair_bytes for pair in range(self._pairs)]
        return [part for at in pairs for part in ([at.load(vectors.kind)] if vectors.has_dot else vectors.read(at))]

    def _products(self, queries: list[Value], keys: list[Value]) -> list[Value]:
        vectors = self._vectors
        sums = [[vectors.constant(0.0)] * len(keys) for _ in queries]
        for column, key in enumerate(keys):
            for index, part in enumerate(self._operands(key)):
                for own, query in zip(sums, queries, strict=True):
                    total = own[column]
                    factor = self._part(query, index)
                    own[column] = vectors.dot(total, part, factor) if vectors.has_dot else part * factor + total
        return [vectors.fold(own) for own in sums]

    def _capped(self, scores: Value) -> Value:
        cap = self._shape.softcap
        return (
            scores if cap is None else (self._vectors.sigmoid(scores * (2 / cap / LOG2_E)) * 2.0 - 1.0) * (cap * LOG2_E)
        )

    def _weigh(self, count: Value, states: list[Value], peaks: list[Value]) -> list[Value]:
        """Turn the scores into weights, and return by how much each state's earlier weights shrink."""
        vectors = self._vectors
        total_at = 2 * self._pairs
        before = [self._part(state, total_at + 1) for state in states]
        peaks = [old.at_least(new) for old, new in zip(before, peaks, strict=True)]
        decays = [vectors.power_of_two(old - new) for old, new in zip(before, peaks, strict=True)]
        totals = [Variable(self._part(state, total_at) * decay) for state, decay in zip(states, decays, strict=True)]
        with loop(0, count, vectors.lanes) as start:
            for member, (total, peak) in enumerate(zip(totals, peaks, strict=True)):
                weights = vectors.power_of_two(self._weight(member, start).load(vectors.kind) - peak)
                self._weight(member, start).store(weights)
                total.value += weights
        for state, total, peak in zip(states, totals, peaks, strict=True):
            (state + total_at * vectors.bytes).store(total.value)
            (state + (total_at + 1) * vectors.bytes).store(peak)
        return decays

    def _add_values(
        self,
        slots: Value,
        left: Value,
        kv_head: Value,
        states: list[Value],
        decays: list[Value],
        fetch: Callable[[Value], None] | None,
    ) -> None:
        vectors = self._vectors
        for first in range(0, 2 * self._pairs, self._breadth):
            indices = range(first, min(first + self._breadth, 2 * self._pairs))
            sums = [
                [Variable(self._part(state, index) * decay) for index in indices]
                for state, decay in zip(states, decays, strict=True)
            ]
            with loop(0, left.at_most(CHUNK)) as key:
                if fetch and not first:
                    fetch(key)
                value = self._cell(self._entry(slots + key), kv_head + self._shape.kv_heads)
                parts = [
                    part for index in indices[::2] for part in vectors.read(value + index // 2 * vectors.pair_bytes)
                ]
                for member, own in enumerate(sums):
                    weight = vectors.spread(self._weight(member, key).load(FLOAT))
                    for total, part in zip(own, parts, strict=True):
                        total.value += weight * part
            for state, own in zip(states, sums, strict=True):
                for index, total in zip(indices, own, strict=True):
                    (state + index * vectors.bytes).store(total.value)

    def _stream_in(self, wanted: Value, slots: Value, left: Value, kv_heads: Span) -> None:
        """Read a chunk in the order of memory. The sum is stored only so that the reads are not optimised away."""
        with when(wanted), loop(0, left.at_most(CHUNK)) as key:
            slot = self._entry(slots + key)
            total = Variable(self._team.whole(0))
            for side in (0, self._shape.kv_heads):
                first, last = (self._cell(slot, head + side) for head in kv_heads)
                with loop(first, last, CACHE_LINE) as at:
                    total.value += at.load(INT)
            self._weights.store(total.value)

    def _prefetch(self, wanted: Value, slots: Value, left: Value, kv_head: Value, kv_heads: Span, key: Value) -> None:
        """The next key head, or after the last one the next chunk. A processor cannot guess such scattered slots."""
        with when(wanted):
            has_next = kv_head + 1 < kv_heads.stop
            slot = self._entry(slots + has_next.choose(key, (key + CHUNK).at_most(left - 1)))
            cell = self._cell(slot, has_next.choose(kv_head + 1, kv_heads.start))
            for side in (0, self._shape.kv_heads * self._head_bytes):
                for offset in range(0, self._head_bytes, CACHE_LINE):
                    (cell + side + offset).prefetch()

    def _context(self, token: Value) -> tuple[Value, Value]:
        """Where in the plan the slots that the token sees start, and how many they are."""
        start = self._entry(token * 3 + 1)
        length = self._entry(token * 3 + 2)
        seen = length.at_most(self._window)
        return start + length - seen, seen

    def _entry(self, index: Value) -> Value:
        return (self._plan + index * 4).load(INT32).cast("sext", INT)

    def _cell(self, slot: Value, head: Value) -> Value:
        return self._cells + head * self._head_bytes + slot * (2 * self._shape.kv_heads * self._head_bytes)

    def _query(self, token: Value, head: Value) -> Value:
        return self._queries + (token % LARGEST_TILE * self._shape.heads + head) * (4 * self._shape.size)

    def _state(self, token: Value, head: Value) -> Value:
        return self._states + (token % LARGEST_TILE * self._shape.heads + head) * self._state_bytes

    def _part(self, floats: Value, index: int) -> Value:
        return (floats + index * self._vectors.bytes).load(self._vectors.kind)

    def _weight(self, member: int, key: Value) -> Value:
        return self._weights + 4 * member * CHUNK + key * 4
