from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rewardsteer.core.decoding import Decoding
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.engine.sampler import choose, likeliest
from rewardsteer.engine.sequence import Sequence

LOGITS = torch.tensor([0.5, 0.25, 0.15, 0.07, 0.03]).log()


def sequence(**settings):
    return Sequence([0], CacheLease(), Usage(), Decoding(9, **settings))


@pytest.mark.parametrize("varied", ["key", "position"])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [0.5, 0.25, 0.15, 0.07, 0.03]),
        ({"temperature": 0.5, "top_k": 3}, [0.25, 0.0625, 0.0225, 0, 0]),
        ({"temperature": 1, "top_p": 0.8}, [0.5, 0.25, 0.15, 0, 0]),
        ({"temperature": 1, "top_p": 0}, [1, 0, 0, 0, 0]),
        ({"temperature": 1e-45}, [1, 0, 0, 0, 0]),
        ({"temperature": 1, "top_k": 99, "min_new": 1, "end_tokens": frozenset({0})}, [0, 0.25, 0.15, 0.07, 0.03]),
    ],
)
def test_tokens_follow_the_distribution(settings, weights, varied):
    draws = 8000
    counts = Counter(
        choose((LOGITS + 9).expand(draws, -1), [sequence(**settings, **{varied: n}) for n in range(draws)])
    )
    assert [counts[token] / draws for token in range(5)] == pytest.approx([w / sum(weights) for w in weights], abs=0.02)
    assert all(weights[token] for token in counts)


def test_neighbours_do_not_change_a_choice():
    torch.manual_seed(0)
    logits = torch.randn(24, 500)
    sequences = [sequence(temperature=row % 3, top_k=40 * (row % 2), key=2**64 - 1 - row) for row in range(24)]
    assert choose(logits, sequences) == [choose(logits[row : row + 1], [sequences[row]])[0] for row in range(24)]


@given(st.integers(0, 999), st.integers(1, 700), st.integers(1, 80), st.sampled_from([torch.float32, torch.bfloat16]))
def test_likeliest_breaks_ties_by_the_lower_id(seed, size, k, dtype):
    logits = torch.randn(3, size, generator=torch.Generator().manual_seed(seed)).mul(2).round().to(dtype)
    assert torch.equal(likeliest(logits, k), logits.argsort(dim=-1, descending=True, stable=True)[:, :k])
