"""All attention paths against one dense softmax, and the GPU path's fixed shapes."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardsteer import RewardModel, Steerer
from rewardsteer.engine import runner_selection
from rewardsteer.engine.cuda.bucket import Bucket, round_up
from rewardsteer.engine.eager.attention import GatherAttention
from rewardsteer.engine.step import Step
from support import reference, tiny
from support.attention import DEVICE, check, random_step

SHAPES = st.sampled_from([(6, 2, 24), (4, 4, 16), (7, 1, 8)])
WINDOWS, CAPS = st.sampled_from([None, 5, 40]), st.sampled_from([None, 2.0])


def check_kernels(step, slots, *options):
    from rewardsteer.engine.cuda.attention import TritonAttention

    bucket = Bucket.of(step)
    attention = TritonAttention(torch.from_numpy(bucket.lay_out(step)).to(DEVICE), bucket)
    check(attention, step, slots, *options, padded=bucket.tokens)
    return bucket


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(1, 30), st.sampled_from([3, 300]), SHAPES, WINDOWS, CAPS)
def test_gathered_attention(seed, runs, longest, shape, window, softcap):
    step, slots = random_step(random.Random(seed), runs, longest, [1, 1, 1, 2, 20])
    writes = torch.tensor([*step.writes, 0, 0], device=DEVICE)
    check(GatherAttention(step.runs, writes), step, slots, shape, window, softcap, padded=len(writes))


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([[1], [1, 3, 20]]), SHAPES, WINDOWS, CAPS)
def test_triton_attention(seed, sizes, shape, window, softcap):
    pytest.importorskip("triton")
    check_kernels(*random_step(random.Random(seed), 3, 150, sizes), shape, window, softcap)


@pytest.mark.parametrize("window", [None, 200])
def test_triton_attention_split_over_a_long_context(window):
    pytest.importorskip("triton")
    step = Step()
    step.add([0], [700], np.arange(1, 701, dtype=np.int32))
    step.add([0], [703], np.arange(701, 704, dtype=np.int32))
    assert check_kernels(step, 704, (6, 2, 24), window, None).splits > 1


def test_buckets_are_few_and_waste_little():
    sizes = {count: round_up(count) for count in range(1, 2049)}
    assert all(count <= size <= max(count + 7, 1.25 * count) for count, size in sizes.items())
    assert len(set(sizes.values())) <= 30


@pytest.fixture
def graphs(monkeypatch):
    """Load models on the GPU's runner, wherever the test runs. Gives the graphs that get compiled."""
    pytest.importorskip("triton")
    from rewardsteer.engine.cuda import graphs

    compiled = []

    def compiler(graph, _):
        compiled.append(graph)
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(graphs, "COMPILER", compiler)
    monkeypatch.setattr(graphs, "PLAN_SIZE", 4096)
    monkeypatch.setattr(runner_selection, "_can_use_graphs", lambda _: True)
    return compiled


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_fixed_shapes_give_the_stock_answer_and_compile_once(name, graphs, tokenizer):
    model = tiny.policy(name)
    steerer = Steerer(model, tokenizer=tokenizer, device=DEVICE)
    assert type(steerer.backend.worker.runner).__name__ == "GraphRunner"
    after_loading = len(graphs)
    prompts = ["Hi", "A prompt that runs past the window."]
    expected = [reference.greedy(model, reference.chat_ids(tokenizer, prompt), 4) for prompt in prompts]
    assert [result.token_ids for result in steerer.batch(prompts, temperature=0, max_tokens=4)] == expected
    assert len(graphs) == after_loading <= 4  # one static and one dynamic, for each kind of layer


def test_fixed_shapes_give_the_stock_reward(graphs, tokenizer):
    model, responses = tiny.classifier("mistral"), ["Yes.", "Yes, gladly."]
    expected = [reference.chat_score(model, tokenizer, "Hi", response) for response in responses]
    reward = RewardModel(model, tokenizer=tokenizer, device=DEVICE)
    assert (type(reward.classifier.worker.runner).__name__, len(graphs)) == ("GraphRunner", 2)
    assert reward.score("Hi", responses) == pytest.approx(expected, abs=1e-3)
