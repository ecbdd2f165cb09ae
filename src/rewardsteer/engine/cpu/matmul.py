"""Matrix products that run at the speed of memory for a few rows, and of the arithmetic units for many.

Weights are stored in *panels*: as many outputs as a pair of vectors holds, input by input, in the order of reading.
Float32 weights that came from bfloat16 are stored as that, which loses nothing and halves what a step reads.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from rewardsteer.engine.cpu.compiling import Team, compiled, has_feature, lanes, threads_for
from rewardsteer.engine.cpu.language import FLOAT, Value, Variable, loop, when
from rewardsteer.engine.cpu.vectors import Vectors, has_dot

TASKS_A_THREAD = 2  # More would balance unequal cores better, but each starts with a panel that nobody fetched.
WORTH_THREADS = 50_000  # weights
STEP = 2  # inputs in each turn of the inner loop


def suits(dtype: torch.dtype, inputs: int) -> bool:
    """oneDNN keeps bfloat16 where the processor has matrix units, which these kernels do not use."""
    return inputs % STEP == 0 and (dtype == torch.float32 or (has_dot(dtype) and not has_feature("amx-bf16")))


class NativeMultiplier:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        (self._outputs, self._inputs), self._dtype, width = weight.shape, weight.dtype, 2 * lanes()
        self._count = -(-self._outputs // width)
        self._width = self._count * width
        half = weight.bfloat16()
        stored = half if half is weight or torch.equal(half.float(), weight) else weight
        self._panels = _in_panels(_padded(stored, self._width), self._dtype)
        self._bias = _padded(weight.new_zeros(self._outputs) if bias is None else bias.to(weight), self._width)
        self._kernel = _product_kernel(self._dtype, stored.dtype)
        self._is_large = weight.numel() > WORTH_THREADS

    def __call__(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        if inputs != self._inputs or x.dtype != self._dtype:
            raise ValueError(f"A product of {self._inputs} inputs in {self._dtype} was given {inputs} in {x.dtype}.")
        x, out, threads = x.contiguous(), x.new_empty((*leading, self._width)), threads_for(self._is_large)
        addresses = x.data_ptr(), self._panels.data_ptr(), self._bias.data_ptr(), out.data_ptr()
        self._kernel(threads, *addresses, x.numel() // inputs, inputs, self._count, TASKS_A_THREAD * threads)
        return out if self._width == self._outputs else out[..., : self._outputs].contiguous()


def _padded(tensor: Tensor, length: int) -> Tensor:
    extra = length - len(tensor)
    return (F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, extra)) if extra else tensor).contiguous()


def _in_panels(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """So that reading a panel gives vectors in the order in which `Vectors.write` takes them for `dtype`."""
    inputs = weight.shape[1]
    if dtype == torch.bfloat16:  # Each lane holds two neighbouring inputs.
        return weight.flatten().view(torch.int32).view(-1, lanes(), 2, inputs // 2).permute(0, 3, 2, 1).contiguous()
    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    return weight.view(-1, 2, lanes(), inputs).permute(order).contiguous()


@functools.cache
def _product_kernel(dtype: torch.dtype, stored: torch.dtype) -> Callable[..., None]:
    tallest = lanes() * 3 // 4  # rows whose sums fit in the registers

    def kernel(
        team: Team,
        x: Value,
        weights: Value,
        bias: Value,
        out: Value,
        rows: Value,
        inputs: Value,
        panels: Value,
        tasks: Value,
    ) -> None:
        vectors, reader = Vectors(team, dtype), Vectors(team, stored)
        panel_bytes, row_bytes, out_bytes = (
            inputs * reader.pair_bytes,
            inputs * vectors.item,
            panels * vectors.pair_bytes,
        )
        tiles, step_bytes = (rows + (tallest - 1)) / tallest, STEP * reader.pair_bytes

        def multiply(panel: Value, tile: Value, first: Value, height: int) -> None:
            """Each tile also fetches its share of the next panel, so that memory works while the sums are made."""
            start, firsts = weights + panel * panel_bytes, vectors.read(bias + panel * vectors.pair_bytes)
            sums = [[Variable(each) for each in firsts] for _ in range(height)]
            source, ahead = Variable(x + first * row_bytes), Variable(start + panel_bytes + tile * panel_bytes / tiles)
            strides, pace = [row_bytes * row for row in range(height)], team.whole(step_bytes) / tiles
            with loop(start, start + panel_bytes, step_bytes) as at:
                for line in range(0, step_bytes, 64):
                    (ahead.value + line).prefetch()
                _add_products(vectors, reader, sums, [source.value + stride for stride in strides], at)
                source.value += STEP * vectors.item
                ahead.value += pace
            for row, own in enumerate(sums):
                vectors.write(
                    out + (first + row) * out_bytes + panel * vectors.pair_bytes, [each.value for each in own]
                )

        with (
            team.share(tasks) as task,
            loop(task * panels / tasks, (task + 1) * panels / tasks) as panel,
            loop(0, tiles) as tile,
        ):
            first = tile * rows / tiles
            height = (tile + 1) * rows / tiles - first
            for possible in range(1, tallest + 1):
                with when(height.equals(possible)):
                    multiply(panel, tile, first, possible)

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
