"""Rounds weights and activations to small integers. Each *group* of 32 neighbouring inputs has a scale of its own.

A *block* holds one group of a panel's weights: vectors of unsigned codes with four inputs in each lane, and then one
vector with the outputs' scales in bfloat16. A weight is its scale times its code less `zero_code`. The 8-bit codes of a
panel's two vectors of outputs take turns, and the 4-bit ones share their bytes.

A *record* holds one group of a row of activations: 32 signed bytes, their scale, and what their products with the zero
code add up to, negated.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from llvmlite import ir

from rewardsteer.engine.cpu.compiling import Team, compiled, lanes
from rewardsteer.engine.cpu.language import FLOAT, INT8, INT32, Value, Variable, loop
from rewardsteer.engine.cpu.vectors import ROUNDER, Vectors, transposed

GROUP = 32
STEPS = GROUP // 4  # A lane multiplies four bytes at a time.
SCALE_AT = GROUP
OFFSET_AT = SCALE_AT + 4
RECORD_BYTES = OFFSET_AT + 4
LEAST_IMPORTANCE = 0.15  # of an error in a weight of zero, where one in the group's largest has 1 more
SMALLEST_PEAK = 1e-30  # so that a group of zeros has a scale to divide by
# The scales that are tried put a group's largest weight at the lowest code, and then this many codes short of it.
SHORTFALLS = {4: (-0.6, 0.3, 6), 8: (0.0, 1.0, 8)}  # the first, the step and the count


def zero_code(bits: int) -> int:
    """The code that stands for a weight of zero."""
    return 1 << (bits - 1)


def block_bytes(bits: int) -> int:
    """The size of one block."""
    return (2 * bits + 1) * 4 * lanes()


def write_record(vectors: Vectors, source: Value, record: Value, bits: int) -> None:
    """Round the group of activations at `source`, for products with weights of that many bits. NaN spreads."""
    whole = ir.VectorType(INT32, GROUP)
    values = vectors.read_in_order(source, GROUP)
    sizes = values.bitcast(whole).apply("and_", 0x7FFFFFFF)  # Floats of one sign are ordered as their bits are.
    peak = sizes.call(f"llvm.vector.reduce.smax.v{GROUP}i32", INT32).bitcast(FLOAT).at_least(SMALLEST_PEAK)
    shifted = values * (peak.like(127.0) / peak).spread(GROUP) + ROUNDER
    codes = shifted.bitcast(whole) - shifted.like(ROUNDER).bitcast(whole)
    record.store(codes.cast("trunc", ir.VectorType(INT8, GROUP)))
    (record + SCALE_AT).store(peak * (1 / 127))
    (record + OFFSET_AT).store(codes.call(f"llvm.vector.reduce.add.v{GROUP}i32", INT32) * -zero_code(bits))


@functools.cache
def block_kernel(source: torch.dtype, dtype: torch.dtype, bits: int) -> Callable[..., None]:
    """Rounds whole panels of weights in `source` into the blocks of a product in `dtype`."""

    def kernel(team: Team, weights: Value, blocks: Value, panels: Value, inputs: Value) -> None:
        reader = Vectors(team, source)
        rounder = _WeightRounder(team, bits)
        groups = inputs / GROUP
        with team.share(panels) as panel, loop(0, groups) as group:
            first = weights + (panel * (2 * lanes()) * inputs + group * GROUP) * reader.item
            scales = []
            codes = []
            for own in Vectors(team, dtype).elements:
                rounder.take(reader, [first + inputs * (output * reader.item) for output in own])
                scales.append(rounder.best_scale())
                codes.append(rounder.codes(scales[-1]))
            pairs = list(zip(*codes, strict=True))
            parts = [low + high * 16 for low, high in pairs] if bits == 4 else [part for pair in pairs for part in pair]
            block = blocks + (panel * groups + group) * block_bytes(bits)
            for index, part in enumerate(parts):
                (block + index * reader.bytes).store(part)
            Vectors(team, torch.bfloat16).write(block + len(parts) * reader.bytes, scales)

    return compiled(kernel)


class _WeightRounder:
    """Rounds one group of a vector of outputs. Each lane is an output, so no sum goes across lanes."""

    def __init__(self, team: Team, bits: int) -> None:
        self._team = team
        self._bits = bits
        self._vectors = Vectors(team, torch.float32)
        self._columns = team.scratch(GROUP * self._vectors.bytes)

    def take(self, reader: Vectors, rows: Sequence[Value]) -> None:
        with loop(0, self._team.whole(GROUP), reader.lanes) as start:
            square = [reader.read_in_order(row + start * reader.item, reader.lanes) for row in rows]
            for index, column in enumerate(transposed(square)):
                (self._columns + (start + index) * reader.bytes).store(column)

    def best_scale(self) -> Value:
        """Of the scales that are tried, the one with the least squared error. Errors in large weights count more."""
        vectors = self._vectors
        lowest, highest = (functools.reduce(pick, self._weights()) for pick in (Value.at_most, Value.at_least))
        highest = highest.at_least(SMALLEST_PEAK)
        peak = (lowest + highest < 0.0).choose(lowest, highest)
        inverse = vectors.constant(1.0) / peak
        shares = [weight * inverse for weight in self._weights()]
        importances = [share * share + LEAST_IMPORTANCE for share in shares]
        first, step, count = SHORTFALLS[self._bits]
        best = Variable(peak)
        least = Variable(vectors.constant(float("inf")))
        with loop(0, self._team.whole(count)) as trial:
            code = vectors.spread(trial.cast("sitofp", FLOAT)) * step + (first - zero_code(self._bits))
            scale = ((peak / code).bitcast(vectors.bits) + 0x8000).apply("and_", -(2**16)).bitcast(vectors.kind)
            error = self._error(scale, importances) / (code * code)
            is_better = error < least.value
            best.value = is_better.choose(scale, best.value)
            least.value = is_better.choose(error, least.value)
        return best.value

    def codes(self, scale: Value) -> list[Value]:
        """A vector for each four inputs, with their codes as the bytes of a lane."""
        inverse = self._vectors.constant(1.0) / scale
        shifted = [self._clamped(weight * inverse) + (ROUNDER + zero_code(self._bits)) for weight in self._weights()]
        codes = [each.bitcast(self._vectors.bits).apply("and_", 0xFF) for each in shifted]
        placed = [code.apply("shl", 8 * (index % 4)) for index, code in enumerate(codes)]
        return [functools.reduce(Value.__add__, placed[4 * step : 4 * step + 4]) for step in range(STEPS)]

    def _error(self, scale: Value, importances: list[Value]) -> Value:
        """In units of the scale."""
        inverse = self._vectors.constant(1.0) / scale
        totals = [self._vectors.constant(0.0)] * 4  # Several sums, so that none waits for the one before.
        for index, (weight, importance) in enumerate(zip(self._weights(), importances, strict=True)):
            exact = weight * inverse
            miss = exact - (self._clamped(exact) + ROUNDER - ROUNDER)
            totals[index % 4] += miss * miss * importance
        return functools.reduce(Value.__add__, totals)

    def _clamped(self, exact: Value) -> Value:
        return exact.at_least(-float(zero_code(self._bits))).at_most(zero_code(self._bits) - 1.0)

    def _weights(self) -> list[Value]:
        return [(self._columns + index * self._vectors.bytes).load(self._vectors.kind) for index in range(GROUP)]
