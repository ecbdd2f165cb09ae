"""Stand-ins for CUDA's streams and graphs, and a compiler of the Triton kernels for GPUs that are not here."""

import ctypes
import itertools
import json
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the recorded operators on the very same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.operators = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        assert not isinstance(result, bool | int | float), f"{operator} would wait for the GPU"
        self.operators.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, recorded in self.operators:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def fake_cuda(monkeypatch):
    """Make torch.cuda's graphs work on the CPU. Gives the list of each capture's stream."""
    pool = itertools.cycle([SimpleNamespace(number=number, wait_stream=lambda _: None) for number in range(32)])
    captures = []

    @contextmanager
    def graph(recording, memory, stream, capture_error_mode):
        captures.append(stream)
        with recording:
            yield

    monkeypatch.setattr(torch.cuda, "Stream", lambda _: next(pool))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(wait_stream=lambda _: None))
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    return captures


class Launched:
    """Calls `function(grid, ...)` where Triton would launch a kernel."""

    def __init__(self, function):
        self.function = function

    def __getitem__(self, grid):
        return partial(self.function, grid)


def quick_kernels():
    """The Triton kernels' contract in torch, for tests that are not about them: the interpreter is slow."""

    def cells(address, slots, *shape):
        count = (int(slots.max()) + 1) * 2 * torch.Size(shape).numel()
        memory = (ctypes.c_float * count).from_address(int(address))
        return torch.frombuffer(memory, dtype=torch.float32).view(-1, 2, *shape)

    def store(grid, k, v, address, writes, *_):
        cells(address, writes[: len(k)], *k.shape[1:])[writes[: len(k)]] = torch.stack((k, v), 1)

    def attend(grid, q, out, _, address, plan, tiles, sinks, scale, window, softcap, kv_heads, group, *sizes):
        for first, count, path, position in tiles[: 4 * grid[0]].view(-1, 4).tolist():
            for token in range(count):
                slots = plan[path : path + position + token + 1][-window:]
                keys, values = cells(address, slots, kv_heads, q.shape[2])[slots].repeat_interleave(group, 2).unbind(1)
                weights = (torch.einsum("hd,shd->hs", q[first + token], keys) * scale).softmax(-1)
                out.view(*q.shape[:2], -1)[first + token, :, : q.shape[2]] = torch.einsum("hs,shd->hd", weights, values)

    def merge(grid, parts, _, out, *sizes):
        out.copy_(parts[:, :, 0])

    return SimpleNamespace(store=Launched(store), attend=Launched(attend), merge=Launched(merge))


def shared_memory(capability, dtype, shape, bucket):
    """The most shared memory that any kernel needs for this attention, when compiled as a launch would compile it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from rewardsteer.engine.cuda import attention, kernels
    from rewardsteer.engine.cuda.bucket import Bucket
    from rewardsteer.engine.kv_pool import PoolLayer

    needs = []

    def compile_(kernel, grid, *args):
        named = dict(zip(kernel.arg_names, args, strict=True))
        constants = {name: value for name, value in named.items() if not torch.is_tensor(value)}
        types = {name: "constexpr" if name in constants else mangle_type(value) for name, value in named.items()}
        aligned = {(at,): [["tt.divisibility", 16]] for at, value in enumerate(args) if torch.is_tensor(value)}
        source = triton.compiler.ASTSource(kernel, types, constants, aligned)
        needs.append(triton.compile(source, GPUTarget("cuda", capability, 32)).metadata.shared)

    launchers = {name: Launched(partial(compile_, getattr(kernels, name))) for name in ("store", "attend", "merge")}
    attention.kernels = SimpleNamespace(**launchers)
    heads, kv_heads, size = shape
    q, k, v = (
        torch.zeros(1, count, bucket[0], size, dtype=getattr(torch, dtype)) for count in (heads, kv_heads, kv_heads)
    )
    attend = attention.TritonAttention(torch.zeros(4096, dtype=torch.int32), Bucket(*bucket))
    attend(PoolLayer(k, torch.zeros(heads) if capability == 90 else None), q, k, v, 0.1, 4096, 50.0)
    return max(needs)


if __name__ == "__main__":  # In a process of its own, because the tests' Triton is the interpreter.
    print(json.dumps([shared_memory(*case) for case in json.loads(sys.argv[1])]))
