"""Random steps, and one dense softmax to check any attention against."""

import numpy as np
import torch

from rewardsteer.engine.kv_pool import PoolLayer
from rewardsteer.engine.step import Step

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def random_step(rng, runs, longest, sizes):
    step, paths, free = Step(), [[]], iter(range(1, 10**6))
    for _ in range(runs):
        parent, size = rng.choice(paths), rng.choice(sizes)
        path = parent[: rng.randint(0, len(parent))] + [next(free) for _ in range(size + rng.randint(0, longest))]
        paths.append(path)
        step.add([0] * size, path[-size:], np.array(path, np.int32))
    return step, next(free)


def check(attention, step, slots, shape, window, softcap, padded=None, dtype=torch.float32, device=DEVICE):
    heads, kv_heads, size = shape
    q, k, v = (torch.randn(1, padded or len(step.tokens), n, size).transpose(1, 2) for n in (heads, kv_heads, kv_heads))
    cells = torch.randn(slots + 50, 2, kv_heads, size)
    cells[0], cells[slots:] = torch.nan, torch.nan
    q, k, v, cells = (part.to(dtype).float() for part in (q, k, v, cells))
    layer, tolerance = PoolLayer(k.to(device, dtype)), 1e-4 if dtype == torch.float32 else 5e-3
    layer.resize(len(cells))
    layer.cells.copy_(cells)
    out = attention(layer, *(part.to(device, dtype) for part in (q, k, v)), 0.3, window, softcap)[0].float().cpu()

    cells[step.writes] = torch.cat((k, v)).permute(2, 0, 1, 3)[: len(step.tokens)]
    for first, count, path in step.runs:
        for index in range(first, first + count):
            seen = path[: step.positions[index] + 1][-(window or 10**9) :]
            keys, values = cells[seen.tolist()].repeat_interleave(heads // kv_heads, 2).unbind(1)
            scores = torch.einsum("hd,shd->hs", q[0, :, index], keys) * 0.3
            weights = ((scores / softcap).tanh() * softcap if softcap else scores).softmax(-1)
            torch.testing.assert_close(
                out[index], torch.einsum("hs,shd->hd", weights, values), atol=tolerance, rtol=tolerance
            )
