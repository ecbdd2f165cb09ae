"""Checks at load that a runner gives the stock model's own logits."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rewardsteer.engine.cpu.packing import is_rounded
from rewardsteer.engine.model import UnsupportedError
from rewardsteer.engine.scheduler import ModelRunner
from rewardsteer.engine.step import Step
from rewardsteer.errors import summary

LENGTH = 12  # tokens in a trial row
SHARED = 5  # of those, the prefix that two rows share


def sample_tokens(model: PreTrainedModel, rows: int) -> Tensor:
    """Ordinary tokens for a trial, [rows, LENGTH], which are the same each time."""
    config = model.config.get_text_config()
    usable = [token for token in range(config.vocab_size // 2, config.vocab_size * 3 // 4) if token != _pad(model)]
    return torch.tensor(np.random.default_rng(0).choice(usable, (rows, LENGTH)), device=model.device)


def agree(ours: Tensor, stock: Tensor, dtype: torch.dtype) -> bool:
    """Whether the two are equal but for rounding, which reaches a few percent in half precision."""
    relative, absolute = (1e-3, 1e-4) if dtype == torch.float32 else (0.1, 0.1)
    error, size = ((values.float() ** 2).mean().sqrt() for values in (ours.float() - stock.float(), stock))
    return ours.shape == stock.shape and bool(error <= absolute + relative * size)


def precision(model: PreTrainedModel) -> torch.dtype:
    """The dtype whose rounding the model's results have. Integer products round as coarsely as half precision."""
    return torch.bfloat16 if is_rounded(model) else model.dtype


def _pad(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def prove(model: PreTrainedModel, build: Callable[[], ModelRunner]) -> ModelRunner:
    """What `build` gives, if two branches off one prefix, packed and then decoded, equal two stock passes."""
    try:
        runner = build()
        tokens = sample_tokens(model, 2)
        tokens[1, :SHARED] = tokens[0, :SHARED]
        with torch.inference_mode():
            stock = torch.cat([model(row[None], use_cache=False).logits for row in tokens])
            ours = _branch(runner, tokens.tolist())
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(f"a trial pass failed with {summary(error)}") from error
    if not agree(ours, stock[:, -1] if stock.ndim == 3 else stock, precision(model)):
        raise UnsupportedError("a trial pass differs from the stock model's")
    return runner


def _branch(runner: ModelRunner, rows: list[list[int]]) -> Tensor:
    runner.pool.resize(2 * LENGTH)
    paths = np.arange(1, 2 * LENGTH + 1, dtype=np.int32).reshape(2, LENGTH)
    paths[1, :SHARED] = paths[0, :SHARED]
    prefill = Step()
    decode = Step(outputs=[0, 1])
    for tokens, path, start in zip(rows, paths, (0, SHARED), strict=True):
        prefill.add(tokens[start:-1], path[start:-1].tolist(), path[:-1])
        decode.add(tokens[-1:], path[-1:].tolist(), path)
    runner.run(prefill)
    return runner.run(decode)
