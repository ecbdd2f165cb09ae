"""Values and loops for kernels. A kernel's Python runs once, to write LLVM code, so its own loops are unrolled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

INT8, INT16, INT32, INT = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT = ir.FloatType()
POINTER = ir.PointerType()


@dataclass(frozen=True)
class Value:
    """A whole number, which may be an address, a float, or a vector. Python numbers mix with any of them."""

    builder: Any
    code: Any

    def __add__(self, other: Any) -> "Value":
        return self._arithmetic("add", "fadd", other)

    def __sub__(self, other: Any) -> "Value":
        return self._arithmetic("sub", "fsub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._arithmetic("mul", "fmul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self._arithmetic("sdiv", "fdiv", other)

    def __mod__(self, other: Any) -> "Value":
        return self.apply("srem", other)

    def __lt__(self, other: Any) -> "Value":
        compare = self.builder.fcmp_ordered if self._is_float else self.builder.icmp_signed
        return self.new(compare("<", self.code, self.like(other).code))

    def equals(self, other: int) -> "Value":
        """Whether this whole number is `other`."""
        return self.new(self.builder.icmp_signed("==", self.code, self.like(other).code))

    def new(self, code: Any) -> "Value":
        """LLVM code as a value of the same kernel."""
        return Value(self.builder, code)

    def like(self, other: Any) -> "Value":
        """`other` in this value's type."""
        return other if isinstance(other, Value) else self.new(ir.Constant(self.code.type, other))

    def apply(self, instruction: str, other: Any) -> "Value":
        """The result of one of LLVM's instructions on this value and `other`."""
        return self.new(getattr(self.builder, instruction)(self.code, self.like(other).code))

    def cast(self, instruction: str, kind: Any) -> "Value":
        """This value as the type `kind`, by one of LLVM's conversions."""
        return self.new(getattr(self.builder, instruction)(self.code, kind))

    def bitcast(self, kind: Any) -> "Value":
        """The same bits as another type."""
        return self.cast("bitcast", kind)

    def call(self, intrinsic: str, kind: Any, *others: "Value") -> "Value":
        """One of LLVM's own functions, with a result of type `kind`, on this value and `others`."""
        arguments = [each.code for each in (self, *others)]
        signature = ir.FunctionType(kind, [argument.type for argument in arguments])
        return self.new(self.builder.call(self.builder.module.declare_intrinsic(intrinsic, fnty=signature), arguments))

    def choose(self, if_true: "Value", if_false: Any) -> "Value":
        """One of two values, by this condition."""
        return self.new(self.builder.select(self.code, if_true.code, if_true.like(if_false).code))

    def at_most(self, limit: Any) -> "Value":
        """The lesser of this value and `limit`. NaN stays NaN, here and in `at_least`."""
        bound = self.like(limit)
        return (bound < self).choose(bound, self)

    def at_least(self, limit: Any) -> "Value":
        """The greater of this value and `limit`."""
        bound = self.like(limit)
        return (self < bound).choose(bound, self)

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """A vector of those lanes, counted through this vector and then `other`."""
        order = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
        return self.new(self.builder.shuffle_vector(self.code, other.code, order))

    def spread(self, count: int) -> "Value":
        """A vector with this number in each of `count` lanes."""
        empty = ir.Constant(ir.VectorType(self.code.type, count), None)
        first = self.new(self.builder.insert_element(empty, self.code, INT32(0)))
        return first.shuffle(first, [0] * count)

    def load(self, kind: Any) -> "Value":
        """The value of type `kind` at this address."""
        return self.new(self.builder.load(self._pointer, typ=kind, align=1))

    def store(self, value: "Value") -> None:
        """Write `value` at this address."""
        self.builder.store(value.code, self._pointer, align=1)

    def prefetch(self, soon: bool = False) -> None:
        """Fetch this address into the second cache, or into the small first one if it is needed `soon`."""
        kind = ir.FunctionType(ir.VoidType(), [POINTER, INT32, INT32, INT32])
        function = self.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        self.builder.call(function, [self._pointer, INT32(0), INT32(3 if soon else 2), INT32(1)])

    @property
    def _pointer(self) -> Any:
        return self.builder.inttoptr(self.code, POINTER)

    @property
    def _is_float(self) -> bool:
        return bool(getattr(self.code.type, "element", self.code.type) == FLOAT)

    def _arithmetic(self, for_whole: str, for_floats: str, other: Any) -> "Value":
        if not self._is_float:
            return self.apply(for_whole, other)
        return self.new(getattr(self.builder, for_floats)(self.code, self.like(other).code, flags=["contract"]))


class Variable:
    """A value that a loop changes."""

    def __init__(self, first: Value) -> None:
        self._first = first
        with first.builder.goto_entry_block():
            self._cell = first.builder.alloca(first.code.type)
        self.value = first

    @property
    def value(self) -> Value:
        """What it holds at this point of the kernel."""
        return self._first.new(self._first.builder.load(self._cell))

    @value.setter
    def value(self, value: Value) -> None:
        value.builder.store(value.code, self._cell)


@contextmanager
def loop(start: Any, stop: Value, step: Any = 1) -> Iterator[Value]:
    """A loop in the kernel, as over `range`."""
    index = Variable(stop.like(start))
    with repeat_until(stop, lambda: index.value) as current:
        yield current
        index.value = current + step


@contextmanager
def repeat_until(stop: Value, take: Any) -> Iterator[Value]:
    """Runs its body for each value that `take` gives, while they are under `stop`."""
    builder = stop.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    current = take()
    builder.cbranch((current < stop).code, body, after)
    builder.position_at_end(body)
    yield current
    builder.branch(test)
    builder.position_at_end(after)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Code that runs only if `condition` holds."""
    with condition.builder.if_then(condition.code):
        yield
