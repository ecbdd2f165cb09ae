"""Matrix products with weights of 8 or 4 bits.

Each row of activations is rounded to 8 bits by itself, so a row's result does not depend on its batch. The products of
a group are summed exactly, as integers, whichever instructions the processor has for that.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from llvmlite import ir
from torch import Tensor

from rewardsteer.engine.cpu.compiling import Team, compiled, has_feature, lanes, threads_for
from rewardsteer.engine.cpu.language import FLOAT, INT8, INT16, INT32, Value, Variable, loop
from rewardsteer.engine.cpu.multiplier import CACHE_LINE, allocate
from rewardsteer.engine.cpu.panels import TASKS_A_THREAD, PanelMultiplier, Tile, each_panel_and_tile
from rewardsteer.engine.cpu.rounding import (
    GROUP,
    OFFSET_AT,
    RECORD_BYTES,
    SCALE_AT,
    STEPS,
    block_bytes,
    block_kernel,
    write_record,
    zero_code,
)
from rewardsteer.engine.cpu.vectors import Vectors

AHEAD = 4096  # bytes between what a lone tile reads and what it fetches


def suits(dtype: torch.dtype, inputs: int) -> bool:
    """Whether these kernels take such activations."""
    return dtype in (torch.float32, torch.bfloat16) and inputs % GROUP == 0


class IntegerMultiplier(PanelMultiplier):
    """Multiplies by weights that it has rounded to `bits` bits."""

    is_exact = False

    def __init__(self, weights: list[Tensor], bias: Tensor | None, dtype: torch.dtype, bits: int) -> None:
        super().__init__(weights, bias, dtype)
        self.name = f"int{bits} products"
        self._bits = bits
        self._groups = self.inputs // GROUP
        self._blocks = allocate(self._panel_count, self._groups, block_bytes(bits), dtype=torch.uint8)
        for slab, blocks in self._slabs(weights, self._blocks):
            source = slab if slab.dtype == torch.bfloat16 else slab.float()
            kernel = block_kernel(source.dtype, dtype, bits)
            kernel(threads_for(self._is_large), source.data_ptr(), blocks.data_ptr(), len(blocks), self.inputs)
        self._kernel = _product_kernel(dtype, bits)

    def rows(self, ids: Tensor) -> Tensor:
        """The weights of the outputs `ids`, [ids, inputs]."""
        panel, half, lane = self._places(ids)
        words = self._blocks.unflatten(2, (-1, lanes(), 4))[panel, :, :, lane]  # [ids, groups, vectors, bytes]
        each = torch.arange(len(ids))
        scales = words[:, :, -1].contiguous().view(torch.bfloat16)[each, :, half]
        if self._bits == 4:
            codes = (words[:, :, :-1] >> (4 * half).view(-1, 1, 1, 1).to(torch.uint8)) & 15
        else:
            codes = words[:, :, :-1].unflatten(2, (STEPS, 2))[each, :, :, half]
        weights: Tensor = (codes.flatten(2).float() - zero_code(self._bits)) * scales[:, :, None]
        return weights.flatten(1).to(self.dtype)

    def _multiply(self, threads: int, x: Tensor, out: Tensor, rows: int) -> None:
        records = torch.empty(rows * self._groups * RECORD_BYTES, dtype=torch.uint8)
        addresses = x.data_ptr(), records.data_ptr(), self._blocks.data_ptr(), self._bias.data_ptr(), out.data_ptr()
        self._kernel(threads, *addresses, rows, self._groups, self._panel_count, TASKS_A_THREAD * threads)


KINDS = {bits: functools.partial(IntegerMultiplier, bits=bits) for bits in (8, 4)}


def byte_instructions() -> str:
    """The best way that this processor has to multiply bytes: "VNNI", "AVX2" or "portable"."""
    if has_feature("avx512vnni" if lanes() == 16 else "avxvnni"):
        return "VNNI"
    return "AVX2" if has_feature("avx512bw" if lanes() == 16 else "avx2") else "portable"


class _VnniSums:
    """In each lane, a running sum of the products of four unsigned codes with four signed bytes."""

    def __init__(self, first: Value, bits: int) -> None:
        self._total = first

    def add(self, codes: Value, values: Value) -> None:
        self._total = self._total.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes()}", codes.code.type, codes, values)

    def total(self) -> Value:
        return self._total


class _ShortSums:
    """The same sums in 16-bit halves of a lane. Those hold a group's products with four bits of a code, and no more."""

    def __init__(self, first: Value, bits: int) -> None:
        self._first = first
        self._shorts = ir.VectorType(INT16, 2 * lanes())
        self._totals = [first.new(ir.Constant(self._shorts, 0))] * (bits // 4)

    def add(self, codes: Value, values: Value) -> None:
        nibbles = _nibbles(codes) if self._totals[1:] else [codes]
        self._totals = [total + self._pairs(part, values) for total, part in zip(self._totals, nibbles, strict=True)]

    def total(self) -> Value:
        total = self._first
        for index, shorts in enumerate(self._totals):
            both = shorts.bitcast(total.code.type)
            total += (both.apply("shl", 16).apply("ashr", 16) + both.apply("ashr", 16)) * 16**index
        return total

    def _pairs(self, codes: Value, values: Value) -> Value:
        """The sums of neighbouring products."""
        if byte_instructions() == "AVX2":
            name = "llvm.x86.avx512.pmaddubs.w.512" if lanes() == 16 else "llvm.x86.avx2.pmadd.ub.sw"
            kind = ir.VectorType(INT8, 4 * lanes())
            return codes.bitcast(kind).call(name, self._shorts, values.bitcast(kind))
        codes, values = (each.bitcast(self._shorts) for each in (codes, values))
        even = codes.apply("and_", 0xFF) * values.apply("shl", 8).apply("ashr", 8)
        return even + codes.apply("lshr", 8) * values.apply("ashr", 8)


def _nibbles(codes: Value) -> list[Value]:
    return [part.apply("and_", 0x0F0F0F0F) for part in (codes, codes.apply("lshr", 4))]


@functools.cache
def _product_kernel(dtype: torch.dtype, bits: int) -> Callable[..., None]:
    tallest = 6 if lanes() == 16 else 3  # rows whose sums fit in the registers
    size = block_bytes(bits)

    def kernel(
        team: Team, x: Value, records: Value, blocks: Value, bias: Value, out: Value,
        rows: Value, groups: Value, panels: Value, tasks: Value,
    ) -> None:  # fmt: skip
        vectors = Vectors(team, dtype)
        panel_bytes = groups * size
        tiles = (rows + (tallest - 1)) / tallest

        def round_rows(tile: Tile) -> None:
            """A tile's records lie group by group, in the order of reading."""
            with loop(0, tile.height) as row, loop(0, groups) as group:
                source = x + ((tile.first + row) * groups + group) * (GROUP * vectors.item)
                record = records + (tile.first * groups + group * tile.height + row) * RECORD_BYTES
                write_record(vectors, source, record, bits)

        def multiply(panel: Value, tile: Tile, height: int) -> None:
            start = blocks + panel * panel_bytes
            firsts = vectors.read(bias + panel * vectors.pair_bytes)
            totals = [[Variable(each) for each in firsts] for _ in range(height)]
            record = Variable(records + tile.first * groups * RECORD_BYTES)
            ahead = Variable(start + tiles.equals(1).choose(team.whole(AHEAD), tile.share_of_next(panel_bytes)))
            pace = team.whole(size) / tiles
            with loop(start, start + panel_bytes, size) as block:
                for line in range(0, size, CACHE_LINE):
                    (ahead.value + line).prefetch(soon=True)
                _add_block(team, bits, totals, block, [record.value + row * RECORD_BYTES for row in range(height)])
                record.value += height * RECORD_BYTES
                ahead.value += pace
            for row, own in enumerate(totals):
                place = (tile.first + row) * panels + panel
                vectors.write(out + place * vectors.pair_bytes, [each.value for each in own])

        with team.share(tiles) as number:
            round_rows(Tile.of(rows, number, tiles))
        with each_panel_and_tile(team, panels, tasks, rows, tiles) as (panel, tile):
            for height in tile.heights(tallest):
                multiply(panel, tile, height)

    return compiled(kernel)


def _add_block(team: Team, bits: int, totals: list[list[Variable]], block: Value, records: Sequence[Value]) -> None:
    vectors = Vectors(team, torch.bfloat16)
    kind = _VnniSums if byte_instructions() == "VNNI" else _ShortSums
    sums = [[kind(vectors.spread((record + OFFSET_AT).load(INT32)), bits) for _ in range(2)] for record in records]
    count = bits // 4  # vectors of codes for each step
    for step in range(STEPS):
        parts = [(block + (count * step + index) * vectors.bytes).load(vectors.bits) for index in range(count)]
        pair = _nibbles(parts[0]) if bits == 4 else parts
        for record, own in zip(records, sums, strict=True):
            values = vectors.spread((record + 4 * step).load(INT32))
            for each, codes in zip(own, pair, strict=True):
                each.add(codes, values)
    scales = vectors.read(block + count * STEPS * vectors.bytes)
    for record, own, row_totals in zip(records, sums, totals, strict=True):
        row_scale = vectors.spread((record + SCALE_AT).load(FLOAT))
        for total, each, scale in zip(row_totals, own, scales, strict=True):
            total.value += each.total().cast("sitofp", vectors.kind) * (scale * row_scale)
