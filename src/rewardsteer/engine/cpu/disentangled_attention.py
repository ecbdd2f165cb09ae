"""The attention of DeBERTa-v2 and v3 on the encoders' kernel. Their own takes two thirds of a long text's time.

A score is query x key, plus query x the key of their distance, plus key x the query of their distance.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rewardsteer.engine.cpu.encoder_attention import attend
from rewardsteer.engine.cpu.vectors import fits

TERMS = 3  # of a score


def disentangled_layers(model: nn.Module, dtype: torch.dtype) -> Iterator[Any]:
    """The model's attention layers that `DisentangledAttention` can stand in for."""
    for layer in model.modules():
        has_all_terms = set(getattr(layer, "pos_att_type", None) or ()) == {"c2p", "p2c"}
        is_relative = has_all_terms and getattr(layer, "relative_attention", False)
        is_usual = is_relative and getattr(layer, "share_att_key", False) and "forward" not in vars(layer)
        if is_usual and fits(dtype, getattr(layer, "attention_head_size", 1)):
            yield layer


class DisentangledAttention:
    """The `forward` of one such layer, for texts that are padded on the right and weights that do not change."""

    def __init__(self, layer: Any) -> None:
        # Holding the layer itself would make a cycle, which keeps its weights in memory.
        self._projections = layer.query_proj, layer.key_proj, layer.value_proj
        self._heads: int = layer.num_attention_heads
        self._span: int = layer.pos_ebd_size
        self._by_bucket: Tensor | None = None

    def __call__(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        *_: Any,
        relative_pos: Tensor,
        rel_embeddings: Tensor,
        **__: Any,
    ) -> tuple[Tensor, None]:
        """The layer's output, and no attention weights."""
        query, key, value = (
            project(hidden_states).unflatten(-1, (self._heads, -1)).transpose(1, 2) for project in self._projections
        )
        lengths = attention_mask[:, 0, 0].sum(-1, dtype=torch.int64)
        by_distance = self._by_distance(relative_pos[0], rel_embeddings)
        return attend(query, key, value, lengths, (TERMS * query.shape[3]) ** -0.5, by_distance).flatten(2), None

    def _by_distance(self, buckets: Tensor, embeddings: Tensor) -> Tensor:
        """From each pair's bucket: [heads x size, key or query, distance], with distances as `attend` counts them."""
        if self._by_bucket is None:
            query, key = (project(embeddings[: 2 * self._span]).T for project in self._projections[:2])
            self._by_bucket = torch.stack([key, query], 1).contiguous()
        columns = (torch.cat([buckets[0].flip(0), buckets[1:, 0]]) + self._span).clamp(0, 2 * self._span - 1)
        return self._by_bucket.gather(2, columns.expand(*self._by_bucket.shape[:2], -1))
