"""Turns a kernel into machine code that runs on torch's own OpenMP threads. Threads of its own would fight those."""

import ctypes
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from rewardsteer.core.openmp import openmp_function
from rewardsteer.engine.cpu.language import INT, INT32, POINTER, Value, repeat_until

COUNTERS = 4  # Each shared loop has a counter.
LINE = 8  # numbers in a cache line, which no two counters share
_engines: list[Any] = []  # They own the code.


class Team:
    """The threads that run one call of a kernel."""

    def __init__(self, builder: Any, counters: Value) -> None:
        self.builder = builder
        self._counters = counters
        self._loops = 0

    @contextmanager
    def share(self, count: Value) -> Iterator[Value]:
        """A loop whose turns go to whichever thread is free. It starts when the loop before it has ended."""
        builder = self.builder
        if self._loops:
            builder.call(_external(builder.module, "GOMP_barrier"), [])
        self._loops += 1
        counter = builder.inttoptr((self._counters + 8 * LINE * self._loops).code, POINTER)
        with repeat_until(count, lambda: count.new(builder.atomic_rmw("add", counter, INT(1), "monotonic"))) as turn:
            yield turn

    def whole(self, number: int) -> Value:
        """A whole number that is known now."""
        return Value(self.builder, INT(number))

    def scratch(self, size: int) -> Value:
        """The address of that many bytes of this thread's own."""
        with self.builder.goto_entry_block():
            cells = self.builder.alloca(INT, -(-size // 8))
            cells.align = 64
            return Value(self.builder, self.builder.ptrtoint(cells, INT))


@functools.cache
def has_feature(name: str) -> bool:
    """Whether the processor has a feature, by LLVM's name for it."""
    return bool(llvm.get_host_cpu_features().get(name))


@functools.cache
def lanes() -> int:
    """How many floats a vector has."""
    return 16 if has_feature("avx512f") else 8


def threads_for(is_large: bool) -> int:
    """The number of threads for a call. Small work is done sooner than shared."""
    return torch.get_num_threads() if is_large else 1


def compiled(kernel: Callable[..., None]) -> Callable[..., None]:
    """`kernel(team, *values)` as a function of a thread count and that many whole numbers."""
    count = len(inspect.signature(kernel).parameters) - 1
    module = ir.Module()
    _write_entry(module, _write_body(module, kernel, count), count)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )
    parsed = llvm.parse_assembly(str(module))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # The kernels are unrolled and vectorised already, and more passes would slow the start.
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    _engines.append(engine := llvm.create_mcjit_compiler(parsed, machine))
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (1 + count))(engine.get_function_address("entry"))


def _write_body(module: Any, kernel: Callable[..., None], count: int) -> Any:
    body = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT]), "body")
    builder = ir.IRBuilder(body.append_basic_block())
    builder.branch(start := body.append_basic_block())
    builder.position_at_end(start)
    shared = Value(builder, body.args[0])
    kernel(Team(builder, shared + 8 * count), *((shared + 8 * index).load(INT) for index in range(count)))
    builder.ret_void()
    return body


def _write_entry(module: Any, body: Any, count: int) -> None:
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT] * (1 + count)), "entry")
    builder = ir.IRBuilder(entry.append_basic_block())
    threads, *arguments = entry.args
    shared = Value(builder, builder.ptrtoint(builder.alloca(INT, count + LINE * (COUNTERS + 1)), INT))
    counters = {count + LINE * number: INT(0) for number in range(1, COUNTERS + 1)}
    for index, value in (dict(enumerate(arguments)) | counters).items():
        (shared + 8 * index).store(shared.new(value))
    parallel = _external(module, "GOMP_parallel", INT, INT, INT32, INT32)
    builder.call(parallel, [builder.ptrtoint(body, INT), shared.code, builder.trunc(threads, INT32), INT32(0)])
    builder.ret_void()


def _external(module: Any, name: str, *arguments: Any) -> Any:
    llvm.add_symbol(name, ctypes.cast(openmp_function(name), ctypes.c_void_p).value)
    return module.globals.get(name) or ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), name)
