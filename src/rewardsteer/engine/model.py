"""Turns a transformers model into one that attends over a pool. It has no model code of its own."""

import copy
import inspect
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from rewardsteer.engine.kv_pool import KVPool, PoolLayer

M = TypeVar("M", bound=nn.Module)

IMPLEMENTATION = "rewardsteer"


class UnsupportedError(Exception):
    """The pool cannot serve this architecture. The message says why."""


class Attention(Protocol):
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
        self.config = config
        self.layers: list[PoolLayer] = []

    def visit(self, module: Any, key: Tensor, value: Tensor, window: int | None, other: dict[str, Any]) -> None:
        if hasattr(module, "pool_layer") or key.shape != value.shape:
            raise UnsupportedError("its attention layers are shared, or their keys and values differ in size")
        if extra := [name for name, item in other.items() if isinstance(item, Tensor) and name != "position_ids"]:
            raise UnsupportedError(f"its attention also takes {extra[0]}")
        if window != self._stated_window(len(self.layers)):
            raise UnsupportedError("it applies its sliding window through a mask alone")
        module.pool_layer = PoolLayer(key)
        self.layers.append(module.pool_layer)

    def _stated_window(self, index: int) -> int | None:
        kinds = getattr(self.config, "layer_types", None)
        sliding = kinds is None or kinds[index] == "sliding_attention"
        return (getattr(self.config, "sliding_window", None) or None) if sliding else None


class PooledModel:
    """A causal language model or classifier that takes packed steps. It takes over `model`, so pass a copy."""

    def __init__(self, model: PreTrainedModel, score: Tensor | None) -> None:
        """`score` is a classifier's head, [labels, hidden size]."""
        self.model, self.device = model, model.device
        self._score = None if score is None else score.float()  # In bfloat16, scores near 20 would tie.
        config = model.config.get_text_config()
        _check_config(model, config)
        model.config._attn_implementation = IMPLEMENTATION

        survey, zero = LayerSurvey(config), torch.zeros(1, dtype=torch.long, device=self.device)
        self.forward(zero, zero, zero, lambda layer, q, *_: q.transpose(1, 2).contiguous(), survey=survey)
        if len(survey.layers) != config.num_hidden_layers:
            raise UnsupportedError("its layers do not all use transformers' attention interface")
        self.pool = KVPool(survey.layers)

    def forward(
        self, tokens: Tensor, positions: Tensor, outputs: Tensor, attend: Attention, **extra: LayerSurvey
    ) -> Tensor:
        """The logits of the tokens at `outputs`; the head runs on those alone."""
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False, "attend": attend}
        if self._score is None:
            logits: Tensor = self.model(**inputs, **extra, logits_to_keep=outputs).logits[0]
            return logits
        hidden: Tensor = self.model.base_model(**inputs, **extra).last_hidden_state
        return hidden[0, outputs].float() @ self._score.T


def _check_config(model: PreTrainedModel, config: PreTrainedConfig) -> None:
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or getattr(model, "_is_stateful", False):
        raise UnsupportedError(f"it has {min(kinds, default='recurrent')} layers")
    if getattr(config, "alibi", False):
        raise UnsupportedError("it uses ALiBi")
    if has_length_dependent_rope(config):
        raise UnsupportedError("its rotary embedding changes with the length of the batch")
    if counts_positions_along_row(model):
        raise UnsupportedError("its attention takes positions from a token's place in the batch")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise UnsupportedError("it is spread over several devices")
