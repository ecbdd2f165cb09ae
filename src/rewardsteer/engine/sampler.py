"""Chooses each row's next token, on the device. A row's choice never depends on its neighbours."""

import math
from collections import abc, defaultdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rewardsteer.core.decoding import COLDEST, Logprobs, Pick
from rewardsteer.core.token_filter import ANY_TOKEN, Mask, Penalty
from rewardsteer.core.tokens import Tokens
from rewardsteer.engine.sequence import Sequence

CHUNK = 64
MOST_CANDIDATES = 2**22  # drawn from at once; each takes about 50 bytes of scratch memory
_POSITION_STRIDE = 0xD1B54A32D192ED03


class Rule(NamedTuple):
    """What rows must have in common to be sampled together."""

    temperature: float
    top_k: int
    top_p: float
    forbidden: frozenset[int]
    is_filtered: bool
    report_top: int
    report_named: Tokens


def choose(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """The next token of each sequence, from `logits` [sequences, vocabulary]. It also fills in `logprobs`."""
    picks: dict[int, Pick] = {}
    while len(picks) < len(sequences):  # A row whose filters turn its token down is drawn again.
        groups: dict[Rule, list[int]] = defaultdict(list)
        for row, sequence in enumerate(sequences):
            if row in picks:
                continue
            if sequence.filters and (pick := sequence.filters.decide()):
                picks[row] = pick
            else:
                groups[_rule(sequence)].append(row)
        for rule, rows in groups.items():
            own = logits if len(rows) == len(sequences) else logits[_on(logits, rows)]
            for row, pick in zip(rows, _pick(own, [sequences[row] for row in rows], rule), strict=True):
                if not (filters := sequences[row].filters) or filters.accepts(pick.token):
                    picks[row] = pick

    for row, pick in picks.items():
        if pick.logprobs:
            sequences[row].logprobs.append(pick.logprobs)
    return [picks[row].token for row in range(len(sequences))]


def _rule(sequence: Sequence) -> Rule:
    how = sequence.decoding
    assert how is not None
    forbidden = how.forbidden_after(len(sequence.generated))
    return Rule(how.temperature, how.top_k, how.top_p, forbidden, bool(how.filters), how.report_top, how.report_named)


def _seed(sequence: Sequence) -> int:
    how = sequence.decoding
    assert how is not None
    return _signed(how.key + (how.position + len(sequence.generated)) * _POSITION_STRIDE)


def _pick(logits: Tensor, sequences: list[Sequence], rule: Rule) -> list[Pick]:
    if rule.is_filtered:
        stacks = [sequence.filters for sequence in sequences if sequence.filters]
        logits = _penalized(logits, [stack.penalties() for stack in stacks])
        drawable = _masked(logits, [stack.drawable() for stack in stacks])
        allowed = _masked(logits, [stack.allowed() for stack in stacks]) if rule.report_top else drawable
    else:
        allowed = logits.index_fill(1, _on(logits, tuple(rule.forbidden)), -torch.inf) if rule.forbidden else logits
        drawable = allowed
    tokens = _sample(drawable, rule, _on(logits, [_seed(sequence) for sequence in sequences])).tolist()
    reports = _report(logits, allowed, rule) if rule.report_top else [None] * len(tokens)
    return [Pick(token, report) for token, report in zip(tokens, reports, strict=True)]


def _penalized(logits: Tensor, penalties: list[list[Penalty]]) -> Tensor:
    """A float32 copy with each row's penalties applied in turn."""
    if not any(penalties):
        return logits
    flat = logits.to(torch.float32, copy=True).flatten()
    for turn in range(max(map(len, penalties))):
        rows = {row: own[turn] for row, own in enumerate(penalties) if turn < len(own)}
        counts = [len(penalty.tokens) for penalty in rows.values()]
        starts = np.repeat(list(rows), counts).astype(np.int64) * logits.shape[1]
        places = _to(logits, starts + np.concatenate([penalty.tokens for penalty in rows.values()]))
        factors = _to(logits, np.repeat([penalty.factor for penalty in rows.values()], counts).astype(np.float32))
        offsets = _to(logits, np.concatenate([penalty.offsets for penalty in rows.values()], dtype=np.float32))
        values = flat[places]
        flat[places] = torch.where(values < 0, values * factors, values / factors) - offsets
    return flat.view(logits.shape)


def _masked(logits: Tensor, masks: list[Mask]) -> Tensor:
    """The masks travel to the device as bits, and a table turns each byte into eight biases."""
    if all(mask == ANY_TOKEN for mask in masks):
        return logits
    rows, size = logits.shape
    vocabulary = (1 << size) - 1
    packed = bytearray().join((mask & vocabulary).to_bytes(-(-size // 8), "little") for mask in masks)
    bits = _to(logits, np.frombuffer(packed, np.uint8)).int()
    return logits + F.embedding(bits, _biases(logits.device, logits.dtype)).view(rows, -1)[:, :size]


@cache
def _biases(device: torch.device, dtype: torch.dtype) -> Tensor:
    """[256, 8]: 0 for each bit of a byte that is set, and minus infinity for the others."""
    table = [[0.0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)]
    return torch.tensor(table, dtype=dtype, device=device)


def _report(raw: Tensor, allowed: Tensor, rule: Rule) -> list[Logprobs]:
    top = likeliest(allowed, rule.report_top)
    k = top.shape[1]
    ids = torch.cat((top, _on(raw, rule.report_named).expand(len(raw), -1)), 1)
    values = allowed.gather(1, ids).float() - raw.float().logsumexp(-1, keepdim=True)
    rows = [list(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]
    return [Logprobs({token: value for token, value in row[:k] if value > -math.inf}, dict(row[k:])) for row in rows]


def likeliest(logits: Tensor, k: int) -> Tensor:
    """The ids of each row's `k` highest logits, best first, with ties going to the lower id.

    They lie in the k chunks with the highest maxima, which spares a selection over the whole vocabulary.
    """
    rows, size = logits.shape
    if size % CHUNK:
        logits = F.pad(logits, (0, -size % CHUNK), value=-torch.inf)
    peaks = logits.reshape(rows, -1, CHUNK).amax(-1)
    chunks = _top(peaks, torch.arange(peaks.shape[1], device=logits.device), min(k, peaks.shape[1]))
    ids = (chunks[:, :, None] * CHUNK + torch.arange(CHUNK, device=logits.device)).flatten(1)
    return ids.gather(1, _top(logits.gather(1, ids), ids, min(k, size)))


def _top(values: Tensor, ids: Tensor, k: int) -> Tensor:
    """`topk` breaks ties arbitrarily, so rank by one integer: the float's bits, then the id."""
    if values.device.type == "mps":  # Before torch 2.13, its `topk` drops the high bits of an int64.
        return _top_by_sorting(values, ids, k)
    bits = values.float().view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return ((ordered.long() << 32) - ids).topk(k).indices


def _top_by_sorting(values: Tensor, ids: Tensor, k: int) -> Tensor:
    by_id = ids.int().expand_as(values).argsort(dim=-1)
    return by_id.gather(1, values.gather(1, by_id).argsort(dim=-1, descending=True, stable=True)[:, :k])


def _sample(logits: Tensor, rule: Rule, seeds: Tensor) -> Tensor:
    """A few rows at a time where each has many candidates, as without `top_k`, to bound the memory."""
    if rule.temperature < COLDEST:
        return logits.float().argmax(-1)
    size = logits.shape[1]
    rows = max(1, MOST_CANDIDATES // min(rule.top_k * CHUNK or size, size))
    if rows >= len(logits):
        return _draw(logits, rule, seeds)
    return torch.cat([_draw(part, rule, own) for part, own in zip(logits.split(rows), seeds.split(rows), strict=True)])


def _draw(logits: Tensor, rule: Rule, seeds: Tensor) -> Tensor:
    if rule.top_k:
        ids = likeliest(logits, rule.top_k)
    elif rule.top_p < 1:
        ids = logits.argsort(dim=-1, descending=True, stable=True)
    else:
        ids = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    scores = logits.gather(1, ids).float() / rule.temperature
    if rule.top_p < 1:
        probabilities = scores.softmax(-1)
        scores = scores.masked_fill(probabilities.cumsum(-1) - probabilities > rule.top_p, -torch.inf)
    return ids.gather(1, (scores + _gumbel(seeds, ids)).argmax(-1, keepdim=True))[:, 0]


def _gumbel(seeds: Tensor, ids: Tensor) -> Tensor:
    """Noise that is a hash (SplitMix64) of the row's seed and the token's id."""
    state = seeds[:, None] + ids * _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * _signed(factor)
    uniform = (((state >> 41) & (2**23 - 1)).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _on(other: Tensor, values: abc.Sequence[int]) -> Tensor:
    return _to(other, np.array(values, np.int64))


def _to(other: Tensor, values: NDArray[Any]) -> Tensor:
    """CUDA stages pageable memory before the call returns, so `values` may be freed at once. MPS does not."""
    return torch.from_numpy(values).to(other.device, non_blocking=other.is_cuda)
