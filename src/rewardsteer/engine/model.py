"""Turns a transformers model into one that attends over a pool. It has no model code of its own."""

import copy
import inspect
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from rewardsteer.engine.kv_pool import KVPool, PoolLayer
from rewardsteer.engine.long_rope import long_rope_threshold, wrap_long_rope
from rewardsteer.engine.recurrent import wrap_mixers
from rewardsteer.engine.state_cache import StateCache
from rewardsteer.errors import summary

M = TypeVar("M", bound=nn.Module)

IMPLEMENTATION = "rewardsteer"
# The kinds in a config's `layer_types`. A hybrid layer is both of the first two.
ATTENDING = {"full_attention", "sliding_attention", "hybrid"}
RECURRENT = {"conv", "linear_attention", "mamba", "hybrid"}
FEED_FORWARD = {"mlp", "moe"}


class UnsupportedError(Exception):
    """The pool cannot serve this architecture. The message says why."""


class Attention(Protocol):
    """One step's attention: it writes a layer's new keys and values to the pool, and attends over each run's path."""

    def __call__(
        self, layer: PoolLayer, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor: ...


def private_copy(model: M) -> M:
    """New modules, parameters and config over the same memory, so that changing the copy leaves `model` alone."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for parameter in model.parameters():
        plain = type(parameter) is nn.Parameter  # Quantised weights are subclasses that carry more than their data.
        memo[id(parameter)] = nn.Parameter(parameter.data, requires_grad=False) if plain else parameter
    return copy.deepcopy(model, memo).eval()


def counts_positions_along_row(model: nn.Module) -> bool:
    """Whether an attention layer numbers its tokens itself, as Llama 4's does, and so counts neighbours and padding.

    No trial at load can show this, because the effect may start thousands of tokens in.
    """
    kinds = {type(module) for module in model.modules() if type(module).__name__.endswith("Attention")}
    return any("arange" in inspect.unwrap(kind.forward).__code__.co_names for kind in kinds)


def has_length_dependent_rope(config: PreTrainedConfig) -> bool:
    """Whether the rotary frequencies depend on the longest position in a pass."""
    parameters = getattr(config, "rope_parameters", None) or {}
    kinds = [part.get("rope_type") for part in (parameters, *parameters.values()) if isinstance(part, dict)]
    return "dynamic" in kinds or "longrope" in kinds


def _pooled_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    attend: Attention,
    survey: "LayerSurvey | None" = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    if survey is not None:
        survey.visit(module, key, value, sliding_window, {"attention_mask": attention_mask, **other})
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(module.pool_layer, query, key, value, scale, sliding_window, softcap), None


AttentionInterface.register(IMPLEMENTATION, _pooled_attention)


class LayerSurvey:
    """Gives each attention layer its share of the pool on a first pass, and notices what the pool would drop."""

    def __init__(self, config: PreTrainedConfig) -> None:
        window = getattr(config, "sliding_window", None) or None
        kinds = _layer_kinds(config) or ["sliding_attention"] * config.num_hidden_layers
        self.windows_to_come = [window if kind == "sliding_attention" else None for kind in kinds if kind in ATTENDING]
        self.layers: list[PoolLayer] = []
        self._inputs: list[tuple[Tensor, Tensor]] = []  # each pool layer's keys and values

    def visit(self, module: Any, key: Tensor, value: Tensor, window: int | None, other: dict[str, Any]) -> None:
        """Check one attention layer's call, and set its `pool_layer`."""
        sinks = other.pop("s_aux", None)
        if hasattr(module, "pool_layer") or not self.windows_to_come or key.shape != value.shape:
            raise UnsupportedError("its attention layers are shared, or their keys and values differ in size")
        if extra := [name for name, item in other.items() if isinstance(item, Tensor) and name != "position_ids"]:
            raise UnsupportedError(f"its attention also takes {extra[0]}")
        if window != self.windows_to_come.pop(0):
            raise UnsupportedError("it applies its sliding window through a mask alone")
        module.pool_layer = self._layer_for(key, value, sinks)

    def _layer_for(self, key: Tensor, value: Tensor, sinks: Tensor | None) -> PoolLayer:
        """A layer that reuses an earlier one's keys and values, as in Gemma 4, writes them to the same cells."""
        for layer, (earlier_key, earlier_value) in zip(self.layers, self._inputs, strict=True):
            if earlier_key is key and earlier_value is value and layer.sinks is sinks:
                return layer
        self.layers.append(PoolLayer(key, sinks))
        self._inputs.append((key, value))
        return self.layers[-1]


class PooledModel:
    """A causal language model or classifier that takes packed steps. It takes over `model`, so pass a copy."""

    def __init__(self, model: PreTrainedModel, score: Tensor | None) -> None:
        """`score` is a classifier's head, [labels, hidden size]."""
        self.model = model
        self.device = model.device
        self._score = None if score is None else score.float()  # In bfloat16, scores near 20 would tie.
        config = model.config.get_text_config()
        _check_config(model, config)
        self._long_rope = wrap_long_rope(model)
        if has_length_dependent_rope(config) and not self._long_rope:
            raise UnsupportedError("its rotary embedding changes with the length of the batch")
        states = _recurrent_states(model) if RECURRENT.intersection(_layer_kinds(config)) else None
        model.config._attn_implementation = IMPLEMENTATION

        survey = LayerSurvey(config)
        zero = torch.zeros(1, dtype=torch.long, device=self.device)
        self.forward(zero, zero, zero, lambda layer, q, *_: q.transpose(1, 2).contiguous(), survey=survey)
        if survey.windows_to_come:
            raise UnsupportedError("its layers do not all use transformers' attention interface")
        self.pool = KVPool(survey.layers, states, long_rope_threshold(config))

    def forward(
        self, tokens: Tensor, positions: Tensor, outputs: Tensor, attend: Attention, **extra: LayerSurvey
    ) -> Tensor:
        """The logits of the tokens at `outputs`; the head runs on those alone."""
        if self._long_rope:
            positions = self._long_rope.unmark(positions)
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False, "attend": attend}
        if self._score is None:
            logits: Tensor = self.model(**inputs, **extra, logits_to_keep=outputs).logits[0]
            return logits
        hidden: Tensor = self.model.base_model(**inputs, **extra).last_hidden_state
        return hidden[0, outputs].float() @ self._score.T


def _layer_kinds(config: PreTrainedConfig) -> list[str]:
    return list(getattr(config, "layer_types", None) or ())


def _recurrent_states(model: PreTrainedModel) -> StateCache:
    try:
        return wrap_mixers(model)
    except Exception as error:  # However the model's own code fails on the trial, the answer is no.
        raise UnsupportedError(f"a trial of its recurrent layers failed with {summary(error)}") from error


def _check_config(model: PreTrainedModel, config: PreTrainedConfig) -> None:
    kinds = set(_layer_kinds(config))
    if unknown := kinds - ATTENDING - RECURRENT - FEED_FORWARD:
        raise UnsupportedError(f"it has {min(unknown)} layers")
    if kinds and not kinds & ATTENDING:
        raise UnsupportedError("it has no attention layers")
    if getattr(model, "_is_stateful", False) and not kinds & RECURRENT:
        raise UnsupportedError("it has recurrent layers of an unknown kind")
    if getattr(config, "alibi", False):
        raise UnsupportedError("it uses ALiBi")
    if counts_positions_along_row(model):
        raise UnsupportedError("its attention takes positions from a token's place in the batch")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise UnsupportedError("it is spread over several devices")
