"""Chooses each row's next token, on the device. A row's choice never depends on its neighbours."""

import math
from collections import abc, defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rewardsteer.core.decoding import Logprobs
from rewardsteer.core.tokens import Tokens
from rewardsteer.engine.sequence import Sequence

CHUNK = 64
COLDEST = 1e-6  # Below this, dividing by the temperature can overflow.
_POSITION_STRIDE = 0xD1B54A32D192ED03


class Rule(NamedTuple):
    """What rows must have in common to be sampled together."""

    temperature: float
    top_k: int
    top_p: float
    forbidden: frozenset[int]
    report_top: int
    report_named: Tokens


def choose(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """The next token of each sequence, from `logits` [sequences, vocabulary]. It also fills in `logprobs`."""
    groups: dict[Rule, list[tuple[int, int]]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        rule, seed = _rule_and_seed(sequence)
        groups[rule].append((row, seed))

    chosen = [0] * len(sequences)
    for rule, members in groups.items():
        rows, seeds = zip(*members, strict=True)
        raw = logits if len(groups) == 1 else logits[_on(logits, rows)]
        allowed = raw.index_fill(1, _on(raw, tuple(rule.forbidden)), -torch.inf) if rule.forbidden else raw
        for row, token in zip(rows, _sample(allowed, rule, _on(logits, seeds)).tolist(), strict=True):
            chosen[row] = token
        if rule.report_top:
            for row, odds in zip(rows, _odds(raw, allowed, rule), strict=True):
                sequences[row].logprobs.append(odds)
    return chosen


def _rule_and_seed(sequence: Sequence) -> tuple[Rule, int]:
    how, count = sequence.decoding, len(sequence.generated)
    assert how is not None
    forbidden = how.forbidden | how.end_tokens if count < how.min_new else how.forbidden
    rule = Rule(how.temperature, how.top_k, how.top_p, forbidden, how.report_top, how.report_named)
    return rule, _signed(how.key + (how.position + count) * _POSITION_STRIDE)


def _odds(raw: Tensor, allowed: Tensor, rule: Rule) -> list[Logprobs]:
    top = likeliest(allowed, rule.report_top)
    ids, k = torch.cat((top, _on(raw, rule.report_named).expand(len(raw), -1)), 1), top.shape[1]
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
    bits = values.float().view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return ((ordered.long() << 32) - ids).topk(k).indices


def _sample(logits: Tensor, rule: Rule, seeds: Tensor) -> Tensor:
    if rule.temperature < COLDEST:
        return logits.float().argmax(-1)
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
    return torch.tensor(values, dtype=torch.long).to(other.device, non_blocking=other.is_cuda)
