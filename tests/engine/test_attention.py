"""All attention paths against one dense softmax."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardsteer.engine.cuda.bucket import Bucket
from rewardsteer.engine.eager.attention import GatherAttention
from rewardsteer.engine.step import Step
from support.attention import DEVICE, check, random_step

SHAPES = st.sampled_from([(6, 2, 24), (4, 4, 16), (7, 1, 8)])
WINDOWS = st.sampled_from([None, 5, 40])
CAPS = st.sampled_from([None, 2.0])


def check_kernels(step, slots, *options, sinks):
    from rewardsteer.engine.cuda.attention import TritonAttention

    bucket = Bucket.of(step, 512)
    attention = TritonAttention(torch.from_numpy(bucket.lay_out(step)).to(DEVICE), bucket)
    check(attention, step, slots, *options, padded=bucket.tokens, sinks=sinks)
    return bucket


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(1, 30), st.sampled_from([3, 300]), SHAPES, WINDOWS, CAPS, st.booleans())
def test_gathered_attention(seed, runs, longest, shape, window, softcap, sinks):
    step, slots = random_step(random.Random(seed), runs, longest, [1, 1, 1, 2, 20])
    writes = torch.tensor([*step.writes, 0, 0], device=DEVICE)
    check(GatherAttention(step.runs, writes), step, slots, shape, window, softcap, padded=len(writes), sinks=sinks)


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([[1], [1, 3, 20]]), SHAPES, WINDOWS, CAPS, st.booleans())
def test_triton_attention(seed, sizes, shape, window, softcap, sinks):
    pytest.importorskip("triton")
    check_kernels(*random_step(random.Random(seed), 3, 150, sizes), shape, window, softcap, sinks=sinks)


@pytest.mark.parametrize("window", [None, 200])
def test_triton_attention_split_over_a_long_context(window):
    pytest.importorskip("triton")
    step = Step()
    step.add([0], [700], np.arange(1, 701, dtype=np.int32))
    step.add([0], [703], np.arange(701, 704, dtype=np.int32))
    assert check_kernels(step, 704, (6, 2, 24), window, None, sinks=window is None).splits > 1
