"""Attention over the pool in plain torch, for any device.

Gathering each row's own keys wastes time on shared prefixes, and one mask over all keys wastes it on strangers.
So runs that share enough are put in a *group*, which reads the union of their slots once under a mask, and groups of
like shape are padded into a *block*, which is one call. A fixed cost model decides both.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rewardsteer.core.tokens import common_prefix_length
from rewardsteer.engine.kv_pool import PoolLayer
from rewardsteer.engine.step import TokenRun

# In units of one token attending to one slot.
READ_COST = 3
CALL_COST = 2000
MAX_BLOCK_SLOTS = 8192  # so that what is gathered stays in the processor's cache
HIDDEN = np.iinfo(np.int32).max


def _cost(tokens: int, slots: int) -> int:
    return slots * (READ_COST + tokens)


@dataclass
class Group:
    """Runs in tree order, each with the number of slots that it shares with the one before."""

    members: list[tuple[TokenRun, int]] = field(default_factory=list)
    tokens: int = 0
    slots: int = 0

    def add(self, run: TokenRun, shared: int) -> None:
        """Take in a run."""
        self.members.append((run, shared))
        self.tokens += run.size
        self.slots += len(run.path) - shared

    def gains_from(self, run: TokenRun, shared: int) -> bool:
        """Whether taking in a run is cheaper than giving it a group of its own."""
        together = _cost(self.tokens + run.size, self.slots + len(run.path) - shared)
        return together < _cost(self.tokens, self.slots) + _cost(run.size, len(run.path))


def _group(runs: list[TokenRun]) -> list[Group]:
    groups: list[Group] = []
    previous = b""
    for key, run in sorted(((run.path.tobytes(), run) for run in runs), key=lambda pair: pair[0]):
        shared = common_prefix_length(previous, key) // run.path.itemsize
        if not groups or not groups[-1].gains_from(run, shared):
            groups.append(Group())
            shared = 0
        groups[-1].add(run, shared)
        previous = key
    return groups


def _batch(groups: list[Group]) -> list[list[Group]]:
    batches: list[list[Group]] = []
    tokens = slots = 0
    for group in sorted(groups, key=lambda group: (group.tokens, group.slots), reverse=True):
        count = len(batches[-1]) if batches else 0
        wider = max(slots, group.slots)
        padding = (count + 1) * _cost(tokens, wider) - count * _cost(tokens, slots) - _cost(group.tokens, group.slots)
        if count and padding < CALL_COST and (count + 1) * wider <= MAX_BLOCK_SLOTS:
            batches[-1].append(group)
            slots = wider
        else:
            batches.append([group])
            tokens = group.tokens
            slots = group.slots
    return batches


class Block:
    """Groups padded to one shape, for one call of attention."""

    def __init__(self, groups: list[Group], device: torch.device) -> None:
        count = len(groups)
        tokens = max(group.tokens for group in groups)
        width = max(group.slots for group in groups)
        slots = np.zeros((count, width), np.int64)
        self.tokens = np.full((count, tokens), -1)  # places in the step; -1 is padding
        self._distance = np.full((count, tokens, width), HIDDEN, np.int32)  # from each token back to each slot
        self._distance[:, :, 0] = 0  # Padding must see something, or its softmax is NaN.
        for index, group in enumerate(groups):
            slots[index] = group.members[0][0].path[0]  # A real slot: stale memory may hold NaN, which no mask hides.
            self._lay_out(group, slots[index], self.tokens[index], self._distance[index])
        self.slots = torch.from_numpy(slots.reshape(-1)).to(device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    @staticmethod
    def _lay_out(
        group: Group, slots: NDArray[np.int64], tokens: NDArray[np.int64], distance: NDArray[np.int32]
    ) -> None:
        position = np.full(len(slots), HIDDEN, np.int32)  # of each slot, in the current run's sequence
        row = column = 0
        for run, shared in group.members:
            length = len(run.path)
            rows = slice(row, row + run.size)
            own = slice(column, column + length - shared)
            slots[own] = run.path[shared:]
            position[position >= shared] = HIDDEN
            position[own] = np.arange(shared, length)
            tokens[rows] = np.arange(run.first, run.first + run.size)
            distance[rows] = np.arange(length - run.size, length, dtype=np.int32)[:, None] - position
            row = rows.stop
            column = own.stop

    def mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """What to add to the scores: [groups, 1, tokens x repeats, slots]."""
        if (window, repeats) not in self._masks:
            hidden = torch.from_numpy((self._distance < 0) | (self._distance >= (window or HIDDEN)))
            mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, repeats] = mask.repeat_interleave(repeats, 1)[:, None].to(self.slots.device)
        return self._masks[window, repeats]


class GatherAttention:
    """Attention for one step. It is planned once, and every layer follows the plan."""

    def __init__(self, runs: list[TokenRun], writes: Tensor) -> None:
        """Tokens past the runs are padding: they write to the scratch slot, and get any token's result."""
        self._writes = writes
        self._blocks = [Block(groups, writes.device) for groups in _batch(_group(runs))]
        self._orders: dict[tuple[int, int], tuple[list[Tensor], Tensor]] = {}

    def __call__(
        self, layer: PoolLayer, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """q is [1, heads, tokens, size], and the result [1, tokens, heads, size]."""
        _, heads, tokens, size = q.shape
        kv_heads = k.shape[1]
        layer.cells.index_copy_(0, self._writes, torch.cat((k, v)).permute(2, 0, 1, 3))
        queries = q.transpose(1, 2).reshape(-1, size)
        gathers, scatter = self._order(heads, kv_heads)
        parts = []
        for block, gather in zip(self._blocks, gathers, strict=True):
            groups = len(block.tokens)
            cells = layer.cells.index_select(0, block.slots).view(groups, -1, 2, kv_heads, size)
            keys, values = cells.permute(2, 0, 3, 1, 4).unbind()
            own = queries.index_select(0, gather).view(groups, kv_heads, -1, size)
            mask = block.mask(window, heads // kv_heads, q.dtype)
            parts.append(_attend(own, keys, values, mask, layer.sinks, scale, softcap).reshape(-1, size))
        attended = parts[0] if len(parts) == 1 else torch.cat(parts)
        return attended.index_select(0, scatter).view(1, tokens, heads, size)

    def _order(self, heads: int, kv_heads: int) -> tuple[list[Tensor], Tensor]:
        """Indices from (token, head) rows into each block, and back. The heads of one key head share the token axis."""
        if (heads, kv_heads) not in self._orders:
            head = np.arange(heads).reshape(1, kv_heads, 1, -1)
            gathers = [(block.tokens[:, None, :, None] * heads + head).reshape(-1) for block in self._blocks]
            rows = np.concatenate(gathers)
            scatter = np.zeros(len(self._writes) * heads, np.int64)
            scatter[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
            *on_device, back = (torch.from_numpy(i.clip(0)).to(self._writes.device) for i in (*gathers, scatter))
            self._orders[heads, kv_heads] = on_device, back
        return self._orders[heads, kv_heads]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """q is [groups, key heads, tokens x the query heads of each, size]."""
    if softcap is None and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    scores = q.float() @ k.float().mT * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(q.shape[1], -1).repeat(1, q.shape[1] * q.shape[2] // len(sinks))[..., None])
    return (scores - total).exp().to(v.dtype) @ v
