"""Launches the attention kernels, as one operator that `torch.compile` does not look into."""

import torch
import triton
from torch import Tensor

from rewardsteer.engine.cuda import kernels
from rewardsteer.engine.cuda.bucket import Bucket
from rewardsteer.engine.kv_pool import PoolLayer
from rewardsteer.engine.step import NO_WINDOW

BLOCK_BYTES = 16384


class TritonAttention:
    """Attention over the pool, for the step that is laid out in `plan`."""

    def __init__(self, plan: Tensor, bucket: Bucket) -> None:
        self.plan = plan
        self.bucket = torch.tensor(bucket)  # In a host tensor, so that a new bucket compiles no layer again.

    def __call__(
        self, layer: PoolLayer, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        q, k, v = (part[0].transpose(0, 1).contiguous() for part in (q, k, v))
        out: Tensor = _attention(
            q, k, v, layer.address, layer.sinks, self.plan, self.bucket, scale, window or NO_WINDOW, softcap or 0.0
        )
        return out[None]


@torch.library.custom_op("rewardsteer::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    address: Tensor,
    sinks: Tensor | None,
    plan: Tensor,
    shape: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """q, k, v and the result are [tokens, heads, size]. Only these kernels read the cells that they write."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    bucket = Bucket(*shape.tolist())
    tokens, heads, size = q.shape
    kv_heads = k.shape[1]
    width = kv_heads * size
    group = heads // kv_heads
    size_pow2 = max(16, triton.next_power_of_2(size))
    kernels.store[(tokens,)](k, v, address, plan[bucket.writes_at :], width, triton.next_power_of_2(width))

    # No tile writes padding's rows, and stale memory there could send a router to an expert that does not exist.
    out = torch.zeros_like(q)
    parts = q.new_zeros(tokens, heads, bucket.splits, size, dtype=torch.float32) if bucket.splits > 1 else out
    log_total = parts.new_zeros(parts.shape[:-1]) if bucket.splits > 1 else out  # Unsplit kernels do not use it.
    # Queries and a few blocks of keys and values must fit in shared memory, and a product needs 16 lanes.
    block = min(64, max(16, BLOCK_BYTES // (size_pow2 * q.element_size())))
    members = max(16 // bucket.tile, min(triton.next_power_of_2(group), block // bucket.tile))
    kernels.attend[(bucket.tiles, kv_heads * triton.cdiv(group, members), bucket.splits)](
        *(q, parts, log_total, address, plan, plan[bucket.tiles_at :], sinks, scale, window, softcap),
        *(kv_heads, group, members, size, size_pow2, bucket.tile, block, bucket.splits),
    )
    if bucket.splits > 1:
        kernels.merge[(tokens * heads,)](parts, log_total, out, size, size_pow2, bucket.splits)
    return out


@_attention.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)
