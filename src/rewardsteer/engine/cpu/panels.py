"""The layout that our product kernels share.

Weights are stored in *panels*: as many outputs as a pair of vectors holds, input by input, in the order of reading.
A kernel multiplies a *tile*, which is as many rows as have their sums in registers, by one panel at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from rewardsteer.engine.cpu.compiling import Team, lanes, threads_for
from rewardsteer.engine.cpu.language import Value, loop, when
from rewardsteer.engine.cpu.multiplier import Multiplier, joined, padded

TASKS_A_THREAD = 2  # More would balance unequal cores better, but each starts with a panel that nobody fetched.
WORTH_THREADS = 50_000  # weights
SLAB = 2**22  # weights that are laid out at a time, which bounds the temporary copies


class PanelMultiplier(Multiplier):
    """A multiplier on our own kernels."""

    def __init__(self, weights: list[Tensor], bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(sum(map(len, weights)), weights[0].shape[1], dtype)
        self._panel_width = 2 * lanes()
        self._panel_count = -(-self.outputs // self._panel_width)
        self._width = self._panel_count * self._panel_width
        self._bias = padded(torch.zeros(0, dtype=dtype) if bias is None else bias.to(dtype), self._width)
        self._is_large = self.outputs * self.inputs > WORTH_THREADS

    def __call__(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        if inputs != self.inputs or x.dtype != self.dtype:
            raise ValueError(f"A product of {self.inputs} inputs in {self.dtype} was given {inputs} in {x.dtype}.")
        out = x.new_empty((*leading, self._width))
        self._multiply(threads_for(self._is_large), x.contiguous(), out, x.numel() // inputs)
        return out if self._width == self.outputs else out[..., : self.outputs].contiguous()

    def _multiply(self, threads: int, x: Tensor, out: Tensor, rows: int) -> None:
        raise NotImplementedError

    def _slabs(self, weights: list[Tensor], panels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some whole panels' weights at a time, each time with the part of `panels` that is for them."""
        width = self._panel_width
        first = 0
        for weight in [joined(weights)] if any(len(weight) % width for weight in weights[:-1]) else weights:
            for slab in weight.split(max(1, SLAB // self.inputs // width) * width):
                count = -(-len(slab) // width)
                yield padded(slab, count * width), panels[first : first + count]
                first += count

    def _places(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The panel, the vector of its pair and the lane from which `Vectors.write` takes each output."""
        panel = ids // self._panel_width
        output = ids % self._panel_width
        if self.dtype == torch.bfloat16:
            return panel, output % 2, output // 2
        return panel, output // lanes(), output % lanes()


class Tile(NamedTuple):
    """The `number`th of the `total` even parts of a product's rows."""

    number: Value
    total: Value
    first: Value
    height: Value

    @classmethod
    def of(cls, rows: Value, number: Value, total: Value) -> "Tile":
        """That tile of so many rows."""
        first = number * rows / total
        return cls(number, total, first, (number + 1) * rows / total - first)

    def share_of_next(self, panel_bytes: Value) -> Value:
        """Where this tile's share of the next panel starts. It fetches that, so memory works while sums are made."""
        return panel_bytes + self.number * panel_bytes / self.total

    def heights(self, tallest: int) -> Iterator[int]:
        """Writes the loop's body once for each height, to run if the tile has it."""
        for height in range(1, tallest + 1):
            with when(self.height.equals(height)):
                yield height


@contextmanager
def each_panel_and_tile(
    team: Team, panels: Value, tasks: Value, rows: Value, tiles: Value
) -> Iterator[tuple[Value, Tile]]:
    """The loops of a product. A task is a stretch of panels, and a panel meets every tile while it is in the cache."""
    with (
        team.share(tasks) as task,
        loop(task * panels / tasks, (task + 1) * panels / tasks) as panel,
        loop(0, tiles) as number,
    ):
        yield panel, Tile.of(rows, number, tiles)
