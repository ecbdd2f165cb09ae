"""Times decoding steps beside their matrix products alone, which no step can beat."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from rewardsteer.doctor.runners import random_model
from rewardsteer.engine.cpu.packing import pack
from rewardsteer.engine.cuda.capture import Graphs
from rewardsteer.engine.model import private_copy
from rewardsteer.engine.runner_selection import proven_runner
from rewardsteer.engine.scheduler import ModelRunner
from rewardsteer.engine.step import Step

ROWS = (1, 5, 160)
PROMPT = 100  # tokens that all rows share
OWN = 28  # tokens that each has added
REPEATS = 7
ROOMY_GPU = 40e9  # free bytes
SETTINGS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The settings above, and then the number of key heads.
SHAPES = {
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3),
    "Llama-3.2-1B": (128256, 2048, 8192, 16, 32, 8),
    "Llama-3-8B": (128256, 4096, 14336, 32, 32, 8),
}


@torch.no_grad()
def time_steps(device: torch.device, dtype: torch.dtype) -> str:
    """The median time of a step of each width, for a random model of a size that suits the device."""
    name = _shape_for(device)
    model = random_model(dict(zip((*SETTINGS, "num_key_value_heads"), SHAPES[name], strict=True)), device, dtype)
    runner = proven_runner(model, False)
    layers = _linear_layers(model)
    lines = [f"a {name} shape at {PROMPT + OWN} tokens, on the path: {runner.path}"]
    for rows in ROWS:
        step, products = _milliseconds(device, _step(runner, rows), _products(layers, rows, device, dtype))
        lines.append(
            f"{rows:>3} wide: step {step:.1f} ms, matrix products alone {products:.1f} ms, {step / products:.2f}x"
        )
    return "\n".join(lines)


def _shape_for(device: torch.device) -> str:
    if device.type != "cuda":
        return "SmolLM2-135M"
    return "Llama-3-8B" if torch.cuda.mem_get_info(device)[0] > ROOMY_GPU else "Llama-3.2-1B"


def _step(runner: ModelRunner, rows: int) -> Callable[[], object]:
    runner.pool.resize(PROMPT + rows * OWN)
    with torch.inference_mode():
        for layer in runner.pool.layers:
            layer.cells.normal_()
    step = Step(outputs=list(range(rows)))
    for first in range(PROMPT + 1, PROMPT + rows * OWN, OWN):
        path = np.array([*range(1, PROMPT + 1), *range(first, first + OWN)], np.int32)
        step.add([first], [first + OWN - 1], path)
    return partial(runner.run, step)


def _linear_layers(model: PreTrainedModel) -> list[tuple[nn.Module, int]]:
    """Each linear layer as a step would run it, with its number of inputs."""
    inputs = {name: layer.in_features for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    if model.device.type == "cpu":
        model = private_copy(model)
        pack(model)
    return [(model.get_submodule(name), count) for name, count in inputs.items()]


def _products(
    layers: list[tuple[nn.Module, int]], rows: int, device: torch.device, dtype: torch.dtype
) -> Callable[[], object]:
    inputs = {count: torch.randn(1, rows, count, device=device, dtype=dtype) for _, count in layers}

    def multiply() -> None:
        for layer, count in layers:
            layer.forward(inputs[count])

    if device.type != "cuda":
        return multiply
    graphs = Graphs(device)  # Otherwise this would time Python's launches.
    graphs.warm_up(multiply)
    graphs.capture(multiply, multiply)
    return partial(graphs.replay, multiply)


@torch.inference_mode()
def _milliseconds(device: torch.device, *works: Callable[[], object]) -> list[float]:
    """The median time of each. They take turns, so that a busy moment slows them alike, and the first turn warms up."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(1 + REPEATS):
        for work, own in zip(works, times, strict=True):
            started = time.perf_counter()
            work()
            torch.get_device_module(device).synchronize()
            own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own[1:]) for own in times]
