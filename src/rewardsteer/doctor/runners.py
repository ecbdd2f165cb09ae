"""Checks whole steps of small random models, on the path that a real model would take."""

import itertools
import random
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from rewardsteer.engine.cuda.bucket import LONG_CONTEXT
from rewardsteer.engine.device import Engine
from rewardsteer.engine.eager.runner import EagerRunner
from rewardsteer.engine.model import PooledModel, private_copy
from rewardsteer.engine.replay_proof import prove_steps
from rewardsteer.engine.runner_selection import proven_runner
from rewardsteer.engine.scheduler import ModelRunner
from rewardsteer.engine.step import Step
from rewardsteer.errors import ModelError

SMALL: dict[str, Any] = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.06,  # large enough for the context to decide the logits
}
SHAPES = [(1, 1), (5, 1), (12, 1), (40, 1), (160, 1), (1, 7), (3, 30), (20, 3)]  # rows, and tokens in each


def random_model(settings: dict[str, Any], device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """A Llama of that shape, with new random weights."""
    with device:
        model: PreTrainedModel = AutoModelForCausalLM.from_config(LlamaConfig(**settings), dtype=dtype)
    model.eval()
    return model.requires_grad_(False)


def check_steps(device: torch.device, dtype: torch.dtype) -> str:
    """Raise unless steps of every kind, in random order and across resizes, equal plain torch's."""
    model = random_model(SMALL, device, dtype)
    runner = proven_runner(model, False)
    count = _prove(runner, model, seed=0)
    return f"{count} in random order, across resizes, equal plain torch on the path: {runner.path}"


def check_dropped_model(engine: Engine, dtype: torch.dtype) -> str:
    """Raise unless a model stays right beside another, and after that one's memory has been freed and reused."""
    models = [random_model(SMALL, engine.device, dtype) for _ in range(2)]
    kept, dropped = (proven_runner(model, False) for model in models)
    _prove(kept, models[0], seed=1)
    _prove(dropped, models.pop(), seed=2)
    del dropped
    engine.free_memory()
    litter = [torch.full((2**power,), torch.nan, device=engine.device) for power in range(10, 25)]
    _prove(kept, models[0], seed=3)
    if not all(tensor.isnan().all() for tensor in litter):
        raise ModelError("A model wrote to memory that had been freed.")
    return "one stays right after the other is dropped"


def _prove(runner: ModelRunner, model: PreTrainedModel, seed: int) -> int:
    steps = _random_steps(random.Random(seed))
    prove_steps(runner, EagerRunner(PooledModel(private_copy(model), None)), steps, model)
    return len(steps)


def _random_steps(rng: random.Random) -> list[Step]:
    """A long prompt, and then steps whose rows go on from it or from the step before, or branch off them."""
    free = itertools.count(1)

    def step_after(parents: list[list[int]], size: int) -> Step:
        step = Step()
        for parent in parents:
            slots = [next(free) for _ in range(size)]
            step.add(rng.choices(range(SMALL["vocab_size"]), k=size), slots, np.array(parent + slots, np.int32))
            step.outputs.append(len(step.tokens) - 1)
        return step

    steps = [step_after([[]], LONG_CONTEXT)]
    for rows, size in rng.sample(SHAPES * 2, 2 * len(SHAPES)):
        paths = [run.path.tolist() for run in rng.choices(steps[0].runs + steps[-1].runs, k=rows)]
        steps.append(step_after([path[: rng.choice([None, rng.randrange(len(path))])] for path in paths], size))
    return steps
