"""Finds the quickest way to run a model on a GPU, by trying each from the top."""

import importlib.util
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedModel

from rewardsteer.engine.cuda import bucket
from rewardsteer.engine.eager.runner import EagerRunner
from rewardsteer.engine.kv_pool import KVPool
from rewardsteer.engine.model import PooledModel, UnsupportedError, has_length_dependent_rope
from rewardsteer.engine.proof import prove, sample_tokens
from rewardsteer.engine.replay_proof import prove_steps
from rewardsteer.engine.scheduler import ModelRunner
from rewardsteer.engine.step import Step


class Rung(NamedTuple):
    """One way to use Triton's kernels."""

    compiles: bool
    captures: bool


RUNGS = (Rung(compiles=True, captures=True), Rung(compiles=False, captures=True), Rung(compiles=False, captures=False))

log = logging.getLogger("rewardsteer")


def cuda_runner(model: PreTrainedModel, copy: Callable[[], PooledModel]) -> ModelRunner:
    """The quickest runner over a `copy` of `model` that gives its answers. A slower one comes with a warning.

    Raises `UnsupportedError` if the pool cannot serve it even in plain torch.
    """
    plain = prove(model, lambda: EagerRunner(copy()))
    rungs, reason = _rungs_for(model, plain.pool)
    runner = plain
    for rung in rungs:
        try:
            runner = _proven(rung, model, copy, plain)
            break
        except UnsupportedError as error:
            reason = f"on a faster path {error}"
    if reason:
        log.warning("This model runs on a slower path (%s), because %s.", runner.path, reason)
    return runner


def _rungs_for(model: PreTrainedModel, pool: KVPool) -> tuple[tuple[Rung, ...], str | None]:
    """The rungs worth trying, and why any are left out."""
    if importlib.util.find_spec("triton") is None:
        return (), "Triton is not installed"
    # Experts, and models without transformers' flag, branch on their data, which no graph can record.
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        return RUNGS[-1:], "it has experts"
    if pool.states:
        return RUNGS[-1:], "it has recurrent layers"
    if has_length_dependent_rope(model.config.get_text_config()):
        return RUNGS[-1:], "it has long RoPE"
    if not getattr(model, "_can_compile_fullgraph", False):
        return RUNGS[-1:], "transformers does not say that it compiles"
    return RUNGS, None


def _proven(rung: Rung, model: PreTrainedModel, copy: Callable[[], PooledModel], plain: ModelRunner) -> ModelRunner:
    from rewardsteer.engine.cuda.runner import GraphRunner

    runner = prove(model, lambda: GraphRunner(copy(), rung.compiles, rung.captures))
    prove_steps(runner, plain, _long_steps(model, min(runner.max_tokens, plain.max_tokens)), model)
    return runner


def _long_steps(model: PreTrainedModel, chunk: int) -> list[Step]:
    """A prompt in chunks and then two decoding steps, past the length at which attention is split."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    length = min(bucket.LONG_CONTEXT + 2, context or bucket.LONG_CONTEXT + 2)
    tokens = np.random.default_rng(1).choice(sample_tokens(model, 4).flatten().tolist(), length).tolist()
    path = np.arange(1, length + 1, dtype=np.int32)
    starts = [*range(0, length - 2, chunk), length - 2, length - 1]
    steps = []
    for start, stop in zip(starts, [*starts[1:], length], strict=True):
        steps.append(Step(outputs=[stop - start - 1]))
        steps[-1].add(tokens[start:stop], path[start:stop].tolist(), path[:stop])
    return steps
