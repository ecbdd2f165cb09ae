"""Checks that a runner with fixed buffers computes each step afresh."""

import torch
from transformers import PreTrainedModel

from rewardsteer.engine.model import UnsupportedError
from rewardsteer.engine.proof import agree
from rewardsteer.engine.scheduler import ModelRunner
from rewardsteer.engine.step import Step
from rewardsteer.errors import summary


@torch.inference_mode()
def prove_steps(runner: ModelRunner, reference: ModelRunner, steps: list[Step], model: PreTrainedModel) -> None:
    """Raise `UnsupportedError` unless both runners give the same logits for each of the steps, in order.

    Between steps the runner's pool moves, and its old cells and its last logits are overwritten with NaN. So a replay
    that does nothing, or that kept an address, cannot pass.
    """
    capacity = max(max(step.writes) for step in steps)
    first_cells = _cells(runner)
    runner.pool.resize(0)
    try:
        reference.pool.resize(capacity)
        for number, step in enumerate(steps):
            last_cells = _cells(runner)
            runner.pool.resize(capacity + number)
            for cells in first_cells + last_cells:
                cells.fill_(torch.nan)
            logits = runner.run(step)
            if not agree(logits, reference.run(step), model.dtype):
                raise UnsupportedError(f"a step at position {max(step.positions)} differs from plain torch's")
            logits.fill_(torch.nan)
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(f"a trial step failed with {summary(error)}") from error
    runner.pool.resize(0)
    reference.pool.resize(0)


def _cells(runner: ModelRunner) -> list[torch.Tensor]:
    return [layer.cells for layer in runner.pool.layers]
