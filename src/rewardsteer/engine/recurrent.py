"""Recurrent layers (short convolutions, gated delta nets and Mamba 2) for packed steps."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from rewardsteer.engine.state_cache import State, StateCache

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # Its name varies with the model and the version.
TRIAL_TOKENS = 8


class PackedMixer(nn.Module):
    """Stands in for a recurrent mixer, and calls it on each batch of a step's segments with a cache of their states."""

    states: StateCache

    def __init__(self, mixer: Any, cache: Any, trial: Tensor) -> None:
        """`cache` is the model's own kind, empty. A first call on `trial` shows which states the mixer keeps there."""
        super().__init__()
        self.mixer = mixer
        self.layer: int = mixer.layer_idx
        argument = next(name for name in CACHE_ARGUMENTS if name in inspect.signature(mixer.forward).parameters)
        self._arguments = {argument: cache}
        mixer(trial, **self._arguments)
        own = cache.layers[self.layer]
        holders = (own.conv_states, own.recurrent_states)
        self._fields = [(holder, key) for holder in holders for key in holder if holder[key] is not None]
        self.initial = [torch.zeros_like(holder[key]) for holder, key in self._fields]
        self._check_that_it_resumes(trial)

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        """Mix each sequence's tokens in a packed row, [1, tokens, size]."""
        out = torch.zeros_like(hidden_states)
        for places, segments in self.states.batches:
            before = zip(*(segment.before[self.layer] for segment in segments), strict=True)
            out[0, places], after = self._call(hidden_states[0, places], [torch.cat(rows) for rows in before])
            for row, segment in enumerate(segments):  # A view would keep the whole batch alive.
                segment.after[self.layer] = [rows[row : row + 1].clone() for rows in after] if segments[1:] else after
        return out

    def _call(self, hidden_states: Tensor, before: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The mixer's output and its states afterwards. It may overwrite `before`."""
        for (holder, key), rows in zip(self._fields, before, strict=True):
            holder[key] = rows
        out = self.mixer(hidden_states, **self._arguments)
        return out, [holder.pop(key) for holder, key in self._fields]

    def _check_that_it_resumes(self, trial: Tensor) -> None:
        """Some mixers start afresh when given several tokens. Then a state of NaN does not reach their output."""
        for poisoned in self.initial:
            before = [state + (torch.nan if state is poisoned else 0) for state in self.initial]
            if not self._call(trial, before)[0].isnan().any():
                raise ValueError("they cannot read several tokens after a saved state")


def wrap_mixers(model: PreTrainedModel) -> StateCache:
    """Replace the model's recurrent mixers in place, and give the cache from which they will take their states.

    Whatever it raises means that they cannot be served.
    """
    config = model.config.get_text_config()
    trial = torch.linspace(0, 999, TRIAL_TOKENS * config.hidden_size).sin().view(1, TRIAL_TOKENS, -1)
    cache = DynamicCache(config=config)
    mixers = {
        name: PackedMixer(module, cache, trial.to(model.device, model.dtype))
        for name, module in model.named_modules()
        if hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())
    }
    initial: State = {mixer.layer: mixer.initial for mixer in mixers.values()}
    if not mixers or len(initial) < len(mixers):
        raise ValueError("they are of an unknown kind")
    states = StateCache(initial, model.device)
    for name, mixer in mixers.items():
        mixer.states = states
        model.set_submodule(name, mixer)
    return states
