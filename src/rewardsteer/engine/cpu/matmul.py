"""Exact matrix products, which run at the speed of memory for a few rows and of the arithmetic units for many.

Float32 weights that came from bfloat16 are stored as that, which loses nothing and halves what a step reads.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rewardsteer.engine.cpu.compiling import Team, compiled, has_feature, lanes
from rewardsteer.engine.cpu.language import FLOAT, Value, Variable, loop
from rewardsteer.engine.cpu.multiplier import CACHE_LINE, allocate
from rewardsteer.engine.cpu.panels import TASKS_A_THREAD, PanelMultiplier, Tile, each_panel_and_tile
from rewardsteer.engine.cpu.vectors import Vectors, has_dot

STEP = 2  # inputs in each turn of the inner loop


def suits(dtype: torch.dtype, inputs: int) -> bool:
    """Whether these kernels are the quickest. oneDNN keeps bfloat16 where the processor has matrix units."""
    return inputs % STEP == 0 and (dtype == torch.float32 or (has_dot(dtype) and not has_feature("amx-bf16")))


class NativeMultiplier(PanelMultiplier):
    """Multiplies by the weights as they are, in float32 or bfloat16."""

    name = "packed products"

    def __init__(self, weights: list[Tensor], bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weights, bias, dtype)
        stored = torch.bfloat16 if dtype == torch.bfloat16 or all(map(_fits_bfloat16, weights)) else dtype
        self._panels = allocate(self._panel_count, self._panel_width * self.inputs, dtype=stored)
        for slab, panels in self._slabs(weights, self._panels):
            if dtype == torch.bfloat16:  # Each lane holds two neighbouring inputs.
                pairs = slab.to(stored).view(torch.int32).view(len(panels), lanes(), 2, -1)
                self._by_place(panels.view(torch.int32)).copy_(pairs.transpose(1, 2))
            else:
                self._by_place(panels).copy_(slab.view(len(panels), 2, lanes(), -1))
        self._kernel = _product_kernel(dtype, stored)

    def rows(self, ids: Tensor) -> Tensor:
        """The weights of the outputs `ids`, [ids, inputs]."""
        panels = self._panels.view(torch.int32) if self.dtype == torch.bfloat16 else self._panels
        return self._by_place(panels)[self._places(ids)].contiguous().view(self._panels.dtype).to(self.dtype)

    def _multiply(self, threads: int, x: Tensor, out: Tensor, rows: int) -> None:
        addresses = x.data_ptr(), self._panels.data_ptr(), self._bias.data_ptr(), out.data_ptr()
        self._kernel(threads, *addresses, rows, self.inputs, self._panel_count, TASKS_A_THREAD * threads)

    @staticmethod
    def _by_place(panels: Tensor) -> Tensor:
        """A view of the panels as [panel, vector of the pair, lane, input], in the order that `Vectors.read` needs."""
        if panels.dtype == torch.bfloat16:
            return panels.view(len(panels), -1, lanes(), 2).permute(0, 3, 2, 1)
        return panels.view(len(panels), -1, 2, lanes()).permute(0, 2, 3, 1)


def _fits_bfloat16(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 or all(
        torch.equal(part.bfloat16().to(part), part) for part in weight.split(256)
    )


@functools.cache
def _product_kernel(dtype: torch.dtype, stored: torch.dtype) -> Callable[..., None]:
    tallest = lanes() * 3 // 4  # rows whose sums fit in the registers

    def kernel(
        team: Team, x: Value, weights: Value, bias: Value, out: Value,
        rows: Value, inputs: Value, panels: Value, tasks: Value,
    ) -> None:  # fmt: skip
        vectors = Vectors(team, dtype)
        reader = Vectors(team, stored)
        panel_bytes = inputs * reader.pair_bytes
        step_bytes = STEP * reader.pair_bytes
        row_bytes = inputs * vectors.item

        def multiply(panel: Value, tile: Tile, height: int) -> None:
            start = weights + panel * panel_bytes
            firsts = vectors.read(bias + panel * vectors.pair_bytes)
            sums = [[Variable(each) for each in firsts] for _ in range(height)]
            source = Variable(x + tile.first * row_bytes)
            strides = [row_bytes * row for row in range(height)]
            ahead = Variable(start + tile.share_of_next(panel_bytes))
            pace = team.whole(step_bytes) / tile.total
            with loop(start, start + panel_bytes, step_bytes) as at:
                for line in range(0, step_bytes, CACHE_LINE):
                    (ahead.value + line).prefetch()
                _add_products(vectors, reader, sums, [source.value + stride for stride in strides], at)
                source.value += STEP * vectors.item
                ahead.value += pace
            for row, own in enumerate(sums):
                place = (tile.first + row) * panels + panel
                vectors.write(out + place * vectors.pair_bytes, [each.value for each in own])

        with each_panel_and_tile(team, panels, tasks, rows, (rows + (tallest - 1)) / tallest) as (panel, tile):
            for height in tile.heights(tallest):
                multiply(panel, tile, height)

    return compiled(kernel)


def _add_products(vectors: Vectors, reader: Vectors, sums: list[list[Variable]], rows: list[Value], at: Value) -> None:
    if vectors.has_dot:
        pair = [(at + index * vectors.bytes).load(vectors.kind) for index in range(2)]
        for row, own in zip(rows, sums, strict=True):
            both = vectors.spread(row.load(FLOAT))
            for total, weights in zip(own, pair, strict=True):
                total.value = vectors.dot(total.value, weights, both)
        return
    for index in range(STEP):
        pair = reader.read(at + index * reader.pair_bytes)
        for row, own in zip(rows, sums, strict=True):
            factor = vectors.spread((row + 4 * index).load(FLOAT))
            for total, weights in zip(own, pair, strict=True):
                total.value += weights * factor
