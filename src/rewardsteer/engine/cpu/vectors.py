"""Arithmetic on vectors of floats, for tensors in float32 or bfloat16."""

import math
from collections.abc import Callable, Sequence

import torch
from llvmlite import ir

from rewardsteer.engine.cpu.compiling import Team, has_feature, lanes
from rewardsteer.engine.cpu.language import FLOAT, INT16, INT32, Value

LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # Adding it leaves a float's whole part in its lowest bits.
LARGEST_POWER = 80.0  # far from the denormal numbers, which are slow


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for LLVM's type."""

    def _to_string(self) -> str:
        return "bfloat"


HALVES = ir.VectorType(_BFloat(), 32)


class Vectors:
    """Tensors are read a *pair* of vectors at a time. In bfloat16, one has the even elements and one the odd."""

    def __init__(self, team: Team, dtype: torch.dtype) -> None:
        self.lanes = lanes()
        self.item = dtype.itemsize
        self.kind = ir.VectorType(FLOAT, self.lanes)
        self.bits = ir.VectorType(INT32, self.lanes)
        self.bytes = 4 * self.lanes
        self.pair_bytes = 2 * self.lanes * self.item
        self.has_dot = has_dot(dtype)
        self._builder = team.builder
        self._is_half = dtype == torch.bfloat16

    @property
    def elements(self) -> list[range]:
        """Which of a pair's elements each of its vectors holds."""
        if self._is_half:
            return [range(half, 2 * self.lanes, 2) for half in range(2)]
        return [range(half * self.lanes, (half + 1) * self.lanes) for half in range(2)]

    def constant(self, number: float | list[float]) -> Value:
        """A vector of floats that are known now."""
        return Value(self._builder, ir.Constant(self.kind, number))

    def spread(self, number: Value) -> Value:
        """A float or a whole number in every lane."""
        return number.spread(self.lanes)

    def read_in_order(self, address: Value, count: int) -> Value:
        """That many elements, as one vector of floats. LLVM splits it if it is wider than the processor's."""
        if not self._is_half:
            return address.load(ir.VectorType(FLOAT, count))
        bits = address.load(ir.VectorType(INT16, count)).cast("zext", ir.VectorType(INT32, count))
        return bits.apply("shl", 16).bitcast(ir.VectorType(FLOAT, count))

    def read(self, address: Value) -> list[Value]:
        """The pair at an address, as floats."""
        if not self._is_half:
            return [address.load(self.kind), (address + self.bytes).load(self.kind)]
        bits = address.load(self.bits)
        return [half.bitcast(self.kind) for half in (bits.apply("shl", 16), bits.apply("and_", -(2**16)))]

    def write(self, address: Value, pair: Sequence[Value]) -> None:
        """Store a pair of floats in the tensors' dtype."""
        if not self._is_half:
            address.store(pair[0])
            (address + self.bytes).store(pair[1])
            return
        bits = [vector.bitcast(self.bits) for vector in pair]
        even, odd = (each + 0x7FFF + each.apply("lshr", 16).apply("and_", 1) for each in bits)  # to nearest even
        address.store(even.apply("lshr", 16).apply("or_", odd.apply("and_", -(2**16))))

    def dot(self, total: Value, first: Value, second: Value) -> Value:
        """`total` plus, in each lane, the products of both bfloat16 halves. Only with `has_dot`."""
        return total.call("llvm.x86.avx512bf16.dpbf16ps.512", self.kind, first.bitcast(HALVES), second.bitcast(HALVES))

    def across(self, vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
        """All lanes combined, in every lane."""
        for step in range(self.lanes.bit_length() - 1):
            vector = combine(vector, vector.shuffle(vector, [lane ^ (1 << step) for lane in range(self.lanes)]))
        return vector

    def fold(self, vectors: Sequence[Value]) -> Value:
        """One vector with each one's partial sums, in order. From as many as there are lanes, their whole sums."""
        if len(vectors) == 1:
            return vectors[0]
        first, second = self.fold(vectors[: len(vectors) // 2]), self.fold(vectors[len(vectors) // 2 :])
        even, odd = (first.shuffle(second, range(start, 2 * self.lanes, 2)) for start in (0, 1))
        return even + odd

    def power_of_two(self, exponent: Value) -> Value:
        """Two to the power of each lane, as exactly as the dtype needs."""
        exponent = exponent.at_least(-LARGEST_POWER).at_most(LARGEST_POWER)
        shifted = exponent + ROUNDER
        rest = exponent - (shifted - ROUNDER)
        terms = 5 if self._is_half else 7
        series = self.constant(math.log(2) ** (terms - 1) / math.factorial(terms - 1))
        for term in reversed(range(terms - 1)):
            series = series * rest + math.log(2) ** term / math.factorial(term)
        return series * (shifted.bitcast(self.bits) + 127).apply("shl", 23).bitcast(self.kind)

    def sigmoid(self, vector: Value) -> Value:
        """The logistic function of each lane."""
        return self.constant(1.0) / (self.power_of_two(vector * -LOG2_E) + 1.0)

    def square_root(self, vector: Value) -> Value:
        """The square root of each lane."""
        return vector.call(f"llvm.sqrt.v{self.lanes}f32", self.kind)


def transposed(square: list[Value]) -> list[Value]:
    """The columns of a square of vectors: its two halves interleaved, once for each bit of its size."""
    size = len(square)
    order = [lane // 2 + lane % 2 * size for lane in range(2 * size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(square[: size // 2], square[size // 2 :], strict=True)
        square = [first.shuffle(second, part) for first, second in pairs for part in (order[:size], order[size:])]
    return square


def has_dot(dtype: torch.dtype) -> bool:
    """Whether the processor multiplies pairs of this dtype in one instruction."""
    return dtype == torch.bfloat16 and lanes() == 16 and has_feature("avx512bf16")


def fits(dtype: torch.dtype, *sizes: int) -> bool:
    """Whether rows of these sizes are whole pairs of a dtype that the kernels read."""
    return dtype in (torch.float32, torch.bfloat16) and all(size % (2 * lanes()) == 0 for size in sizes)
