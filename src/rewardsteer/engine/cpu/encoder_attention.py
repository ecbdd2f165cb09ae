"""Attention for encoders, in which every token sees its whole text. torch's is a third of a long text's time.

Each lane is a query, so no sum goes across lanes, and a text's result does not depend on its padding or its batch.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from rewardsteer.engine.cpu.attention_kernel import CHUNK, UNSEEN, Strided
from rewardsteer.engine.cpu.compiling import Team, compiled, lanes, threads_for
from rewardsteer.engine.cpu.language import FLOAT, INT, Value, Variable, loop
from rewardsteer.engine.cpu.vectors import LOG2_E, Vectors, fits, transposed

IMPLEMENTATION = "rewardsteer_encoder"
WORTH_THREADS = 5000  # pairs of a query and a key


def encoder_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> Any:
    """transformers' attention interface. Whatever is more than padding on the right is left to torch."""
    batch, heads, _, size = query.shape
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    is_biased = any(isinstance(item, Tensor) and name != "position_ids" for name, item in options.items())
    is_plain = key.shape == value.shape and key.shape[:2] == (batch, heads) and query.stride(3) == 1
    suits = is_plain and fits(query.dtype, size) and not is_causal and not is_biased
    lengths = _lengths(attention_mask, batch, key.shape[2]) if suits else None
    if lengths is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    return attend(query, key, value, lengths, options.get("scaling") or size**-0.5), None


def attend(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, scale: float, by_distance: Tensor | None = None
) -> Tensor:
    """[texts, tokens, heads, size] from three of [texts, heads, tokens, size], and the number of keys in each text.

    `by_distance` is [heads x size, 2, 2 x tokens - 1]: a key and a query for each position of a query less that of a
    key, from the least. Their products with the pair's own query and key are added to its score.
    """
    batch, heads, tokens, size = query.shape
    keys, values = (part.to(torch.float32, memory_format=torch.contiguous_format).contiguous() for part in (key, value))
    table = torch.empty(0) if by_distance is None else _distance_table(by_distance, scale)
    out = query.new_empty((batch, tokens, heads, size))
    _kernel(query.dtype, size, scale, by_distance is not None)(
        threads_for(batch * heads * tokens * key.shape[2] > WORTH_THREADS),
        *(query.data_ptr(), *query.stride()[:3], keys.data_ptr(), values.data_ptr(), lengths.data_ptr()),
        *(out.data_ptr(), batch, heads, tokens, key.shape[2], table.data_ptr(), table.shape[-1]),
    )
    return out


def _distance_table(by_distance: Tensor, scale: float) -> Tensor:
    """Its queries are scaled as the kernel scales the others. The last tile of queries reads past the last distance."""
    distances = by_distance.shape[2]
    table = torch.empty((*by_distance.shape[:2], distances + 2 * lanes()), dtype=torch.float32)
    table[..., :distances] = by_distance
    table[..., distances:] = 0
    table[:, 1] *= scale * LOG2_E
    return table


AttentionInterface.register(IMPLEMENTATION, encoder_attention)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])


def _lengths(mask: Tensor | None, batch: int, width: int) -> Tensor | None:
    """The number of keys in each text, if the mask hides nothing but the padding after them."""
    if mask is None:
        return torch.full((batch,), width)
    if mask.dtype != torch.bool or mask.ndim != 4 or (len(mask), mask.shape[3]) != (batch, width):
        return None
    lengths = mask[:, 0, 0].sum(-1)
    padding = (torch.arange(width) < lengths[:, None, None, None]).expand_as(mask)
    return lengths if lengths.all() and torch.equal(mask, padding) else None


@functools.cache
def _kernel(dtype: torch.dtype, size: int, scale: float, is_relative: bool) -> Callable[..., None]:
    def kernel(
        team: Team, q: Value, q_text: Value, q_head: Value, q_token: Value, k: Value, v: Value, lengths: Value,
        out: Value, texts: Value, heads: Value, tokens: Value, width: Value, table: Value, distances: Value,
    ) -> None:  # fmt: skip
        writer = _Writer(team, dtype, size)
        tiles = (tokens + (writer.height - 1)) / writer.height
        with team.share(texts * heads * tiles) as task:
            text = task / tiles / heads
            head = task / tiles % heads
            rows = [(task % tiles * writer.height + row).at_most(tokens - 1) for row in range(writer.height)]
            queries = Strided(q + text * q_text * dtype.itemsize, q_head, q_token)
            writer.begin([queries.at(row, head, dtype.itemsize) for row in rows], scale * LOG2_E)
            length = (lengths + text * 8).load(INT)
            with loop(0, length, CHUNK) as start:
                first = (task / tiles * width + start) * (4 * size)
                column = task % tiles * writer.height - start + (width - 1)
                relative = _Distances(table + (head * (2 * size) * distances + column) * 4, distances * 4)
                writer.attend(k + first, v + first, (length - start).at_most(CHUNK), relative if is_relative else None)
            writer.finish([out + ((text * tokens + row) * heads + head) * (size * dtype.itemsize) for row in rows])

    return compiled(kernel)


class _Distances(NamedTuple):
    """Where one head's distance table has that from a chunk's first key to a tile's first query."""

    first: Value
    row_bytes: Value


class _Writer:
    """Writes the code for one head of as many queries as a pair of vectors holds. Its tables are rows of such pairs."""

    def __init__(self, team: Team, dtype: torch.dtype, size: int) -> None:
        self.height = 2 * lanes()
        self._team = team
        self._size = size
        self._vectors = Vectors(team, dtype)
        self._floats = Vectors(team, torch.float32)
        self._block = lanes() // 2  # rows of a table whose sums fit in the registers
        self._queries, self._sums, self._weights = (team.scratch(rows * 8 * lanes()) for rows in (size, size, CHUNK))

    def begin(self, queries: list[Value], factor: float) -> None:
        vectors = self._vectors
        with loop(0, self._team.whole(self._size), vectors.lanes) as start:
            for half in range(2):
                own = queries[half * vectors.lanes : (half + 1) * vectors.lanes]
                square = [vectors.read_in_order(query + start * vectors.item, vectors.lanes) for query in own]
                for index, column in enumerate(transposed(square)):
                    self._cell(self._queries, start + index, half).store(column * factor)
                    self._cell(self._sums, start + index, half).store(vectors.constant(0.0))
        self._peaks = [Variable(vectors.constant(UNSEEN)) for _ in range(2)]
        self._totals = [Variable(vectors.constant(0.0)) for _ in range(2)]

    def attend(self, keys: Value, values: Value, count: Value, distances: _Distances | None) -> None:
        """Take in one chunk of keys and values."""
        vectors = self._floats
        row_bytes = 4 * self._size
        before = [peak.value for peak in self._peaks]
        with loop(0, count, self._block) as start:
            places = [(start + index).at_most(count - 1) for index in range(self._block)]
            own = [keys + place * row_bytes for place in places]
            firsts = [[vectors.constant(0.0)] * 2] * self._block
            if distances:
                firsts = self._distance_scores(own, places, distances)
            for index, pair in enumerate(self._products(firsts, self._queries, self._team.whole(self._size), own, 4)):
                vectors.write(self._cell(self._weights, start + index), pair)
                for peak, scores in zip(self._peaks, pair, strict=True):
                    peak.value = peak.value.at_least(scores)
        decays = [vectors.power_of_two(old - peak.value) for old, peak in zip(before, self._peaks, strict=True)]
        for half, (total, peak) in enumerate(zip(self._totals, self._peaks, strict=True)):
            total.value *= decays[half]
            with loop(0, count) as key:
                cell = self._cell(self._weights, key, half)
                weights = self._vectors.power_of_two(cell.load(vectors.kind) - peak.value)
                cell.store(weights)
                total.value += weights
        with loop(0, self._team.whole(self._size), self._block) as start:
            cells = [self._cell(self._sums, start + index) for index in range(self._block)]
            firsts = [[part * decay for part, decay in zip(vectors.read(cell), decays, strict=True)] for cell in cells]
            own = [values + (start + index) * 4 for index in range(self._block)]
            for cell, pair in zip(cells, self._products(firsts, self._weights, count, own, row_bytes), strict=True):
                vectors.write(cell, pair)

    def finish(self, outputs: list[Value]) -> None:
        """Write the lanes from the last: those past the text's end have its last output, but not its distances."""
        vectors = self._vectors
        with loop(0, self._team.whole(self._size), self.height) as start:
            for half in (1, 0):
                scale = vectors.constant(1.0) / self._totals[half].value
                squares = [
                    transposed(
                        [self._cell(self._sums, start + index, half).load(vectors.kind) * scale for index in own]
                    )
                    for own in vectors.elements
                ]
                for lane, pair in reversed(list(enumerate(zip(*squares, strict=True)))):
                    vectors.write(outputs[half * vectors.lanes + lane] + start * vectors.item, pair)

    def _distance_scores(self, keys: list[Value], places: list[Value], distances: _Distances) -> list[list[Value]]:
        """What distance adds to each key's scores. The lanes' distances from one key lie side by side in the table."""
        floats = self._floats
        sums = [[Variable(floats.constant(0.0)) for _ in range(2)] for _ in keys]
        with loop(0, self._team.whole(self._size)) as index:
            queries = floats.read(self._cell(self._queries, index))
            for own, key, place in zip(sums, keys, places, strict=True):
                factor = floats.spread((key + index * 4).load(FLOAT))
                cell = distances.first + distances.row_bytes * index * 2 - place * 4
                terms = zip(own, queries, floats.read(cell), floats.read(cell + distances.row_bytes), strict=True)
                for total, query, distance_key, distance_query in terms:
                    total.value = total.value + query * distance_key + factor * distance_query
        return [[total.value for total in own] for own in sums]

    def _products(
        self, firsts: list[list[Value]], table: Value, count: Value, factors: list[Value], stride: int
    ) -> list[list[Value]]:
        """For each list of floats in `factors`, its pair in `firsts` plus the table's rows times those floats."""
        sums = [[Variable(first) for first in pair] for pair in firsts]
        with loop(0, count) as index:
            pair = self._floats.read(self._cell(table, index))
            for own, address in zip(sums, factors, strict=True):
                factor = self._floats.spread((address + index * stride).load(FLOAT))
                for total, part in zip(own, pair, strict=True):
                    total.value += part * factor
        return [[total.value for total in own] for own in sums]

    def _cell(self, table: Value, row: Value, half: int = 0) -> Value:
        return table + row * self._floats.pair_bytes + half * self._floats.bytes
