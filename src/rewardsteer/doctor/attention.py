"""Checks each kind of attention over the pool against one dense softmax."""

import importlib.util
import itertools
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rewardsteer.engine.cpu.products import has_kernels
from rewardsteer.engine.cuda.bucket import Bucket
from rewardsteer.engine.eager.attention import GatherAttention
from rewardsteer.engine.kv_pool import PoolLayer
from rewardsteer.engine.model import Attention
from rewardsteer.engine.step import Step
from rewardsteer.errors import ModelError

SCALE = 0.3
SPARE_SLOTS = 50
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}

# Gives a step's attention on a device, and the number of tokens that it is padded to.
Builder = Callable[[Step, torch.device], tuple[Attention, int]]


class Case(NamedTuple):
    """One layer's attention in one step, whose paths use the slots below `slots`."""

    step: Step
    slots: int
    shape: tuple[int, int, int]  # heads, key heads, head size
    window: int | None
    softcap: float | None
    has_sinks: bool = False


def check_attention(device: torch.device, dtype: torch.dtype) -> str:
    """Raise `ModelError` unless every attention that the device can run is right in this dtype."""
    rng = random.Random(0)
    cases = [
        Case(*random_step(rng, 5, 100, [1, 3, 40]), (8, 2, 128), None, None),
        Case(*random_step(rng, 20, 50, [1]), (6, 2, 64), 30, 2.0),
        Case(*random_step(rng, 3, 900, [1]), (4, 1, 256), None, None, has_sinks=True),
    ]
    errors = {}
    for name, build in _kinds(device, dtype).items():
        errors[name] = max(error_of(*build(case.step, device), case, device, dtype) for case in cases)
        if errors[name] > TOLERANCES[dtype]:
            raise ModelError(f"{name} is off by {errors[name]:.1e}, where rounding explains {TOLERANCES[dtype]:.0e}.")
    return ", ".join(f"{name} within {error:.0e}" for name, error in errors.items())


def random_step(rng: random.Random, runs: int, longest: int, sizes: Sequence[int]) -> tuple[Step, int]:
    """Runs of the given sizes on a random tree, with up to `longest` cached tokens on each branch, and its size."""
    step = Step()
    paths: list[list[int]] = [[]]
    free = itertools.count(1)
    for _ in range(runs):
        parent = rng.choice(paths)
        size = rng.choice(sizes)
        path = parent[: rng.randint(0, len(parent))] + [next(free) for _ in range(size + rng.randint(0, longest))]
        paths.append(path)
        step.add([0] * size, path[-size:], np.array(path, np.int32))
    return step, next(free)


def error_of(attention: Attention, tokens: int, case: Case, device: torch.device, dtype: torch.dtype) -> float:
    """The largest error on random values, for a step padded to `tokens`. Reading an unused slot makes it infinite."""
    heads, kv_heads, size = case.shape
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, tokens, count, size, generator=generator).transpose(1, 2).to(dtype)
        for count in (heads, kv_heads, kv_heads)
    )
    cells = torch.randn(case.slots + SPARE_SLOTS, 2, kv_heads, size, generator=generator).to(dtype)
    cells[0] = cells[case.slots :] = torch.nan
    sinks = 3 * torch.randn(heads, generator=generator) if case.has_sinks else None
    layer = PoolLayer(k.to(device), sinks)
    layer.resize(len(cells))
    layer.cells.copy_(cells)
    ours = attention(layer, q.to(device), k.to(device), v.to(device), SCALE, case.window, case.softcap)

    real = len(case.step.tokens)
    cells[case.step.writes] = torch.cat((k, v)).permute(2, 0, 1, 3)[:real]
    dense = _dense(q[0].float(), cells.float(), sinks, case)
    errors = (ours[0, :real].float().cpu() - dense).abs() / (1 + dense.abs())
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def _dense(q: Tensor, cells: Tensor, sinks: Tensor | None, case: Case) -> Tensor:
    """[tokens, heads, size], one token at a time."""
    results = []
    for first, size, path in case.step.runs:
        for index in range(first, first + size):
            seen = path[: case.step.positions[index] + 1][-(case.window or len(path)) :]
            keys, values = cells[seen.tolist()].repeat_interleave(len(q) // cells.shape[2], 2).unbind(1)
            scores = torch.einsum("hd,shd->hs", q[:, index], keys) * SCALE
            if case.softcap:
                scores = (scores / case.softcap).tanh() * case.softcap
            if sinks is not None:
                scores = torch.cat((scores, sinks[:, None]), 1)
            results.append(torch.einsum("hs,shd->hd", scores.softmax(-1)[:, : len(seen)], values))
    return torch.stack(results)


def _kinds(device: torch.device, dtype: torch.dtype) -> dict[str, Builder]:
    kinds: dict[str, Builder] = {"plain torch": _gathered}
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        kinds["Triton"] = _on_triton
    if device.type == "cpu" and has_kernels() and dtype != torch.float16:
        kinds["the CPU kernel"] = _native
    return kinds


def _gathered(step: Step, device: torch.device) -> tuple[Attention, int]:
    return GatherAttention(step.runs, torch.tensor(step.writes, device=device)), len(step.tokens)


def _native(step: Step, device: torch.device) -> tuple[Attention, int]:
    from rewardsteer.engine.cpu.attention import NativeAttention

    return NativeAttention(step.runs, torch.tensor(step.writes, device=device)), len(step.tokens)


def _on_triton(step: Step, device: torch.device) -> tuple[Attention, int]:
    from rewardsteer.engine.cuda.attention import TritonAttention
    from rewardsteer.engine.cuda.runner import GraphRunner

    bucket = Bucket.of(step, GraphRunner.max_rows)
    return TritonAttention(torch.from_numpy(bucket.lay_out(step)).to(device), bucket), bucket.tokens
