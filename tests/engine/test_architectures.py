"""Every architecture gives what stock transformers gives, on whichever backend serves it."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rewardsteer import Darwin, DeAL, InputError, ModelError, Replacement, RewardModel, Steerer
from rewardsteer.backends import workers
from rewardsteer.backends.base import Continuation
from rewardsteer.core import event_loop
from rewardsteer.core.lease import CacheLease
from rewardsteer.engine.cpu.products import can_pack
from rewardsteer.engine.model import UnsupportedError
from support import SMOL, reference, tiny

PROMPTS = ["Hi", "A prompt that runs well past a window of sixteen tokens.", "A prompt that runs elsewhere."]
RESPONSES = ["Yes.", "Yes, and then a good deal more than the window holds.", "", "No.", "Yes, and then some."]
WITH_SCORE_HEAD = [*tiny.POOLED, "sinks", "gemma3", "long-rope", "qwen3.5"]


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_greedy_output_equals_stock_generate(name, tokenizer, caplog):
    model = tiny.policy(name)
    steerer = Steerer(model, tokenizer=tokenizer, device="auto")
    results = steerer.batch(PROMPTS, temperature=0, max_tokens=30)
    cached = name != "long-rope"  # With a cache, transformers 5.17 loses the context at the threshold.
    expected = [reference.greedy(model, reference.chat_ids(tokenizer, text), 30, use_cache=cached) for text in PROMPTS]
    assert [result.token_ids for result in results] == expected
    if name != "falcon":
        assert results[0].stats.backend == ("stock" if name in tiny.STOCK else "pool")
        assert ("stock backend, because" in caplog.text) == (name in tiny.STOCK)


@pytest.mark.parametrize("name", [*WITH_SCORE_HEAD, "falcon", "falcon-alibi", "bloom", "dynamic-rope"])
def test_cached_rewards_equal_a_stock_forward_pass(name, tokenizer):
    model = tiny.classifier(name)
    reward = RewardModel(model, tokenizer=tokenizer, device="auto")
    assert name not in WITH_SCORE_HEAD or reward.classifier.name == "pool"
    for prompt in PROMPTS * 2:  # The second time, everything is cached.
        expected = [reference.chat_score(model, tokenizer, prompt, response) for response in RESPONSES]
        assert reward.score(prompt, RESPONSES) == pytest.approx(expected, abs=1e-3)


def logprobs(steerer, continuations):
    with CacheLease() as lease:
        return event_loop.run(steerer.backend.logprobs(continuations, lease, lease.policy)), lease.policy.computed


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "qwen3.5", *tiny.STOCK])
def test_given_tokens_have_the_log_probabilities_of_a_stock_forward_pass(name, tokenizer):
    model = tiny.policy(name)
    steerer = Steerer(model, tokenizer=tokenizer, device="auto")
    prompt = tuple(reference.chat_ids(tokenizer, "Hi"))
    cached = tuple(steerer.generate("Hi", temperature=0, max_tokens=20, min_tokens=20).token_ids)
    long = tuple(number * 7 % 256 for number in range(600))
    pairs = [
        (prompt, cached),
        (prompt, ()),
        (prompt, (5,)),
        (prompt, (*cached[:9], 3, 4)),
        ((9,), long),
        ((9, 8), (7,)),
    ]
    values, computed = logprobs(steerer, [Continuation(*pair) for pair in pairs])
    assert computed <= sum(len(prefix + tokens) for prefix, tokens in pairs)
    for (prefix, tokens), row in zip(pairs, values, strict=True):
        stock = model(torch.tensor([prefix + tokens])).logits[0, len(prefix) - 1 :].log_softmax(-1)
        assert row == pytest.approx([stock[at, token].item() for at, token in enumerate(tokens)], abs=1e-3)


@pytest.mark.parametrize(
    ("prefix", "tokens", "error", "words"),
    [((), (1,), InputError, "not empty"), ((1,), (1,) * 1024, InputError, "1,025"), ((1,), (999,), ModelError, "ids")],
)
def test_given_tokens_that_cannot_be_read_are_refused(prefix, tokens, error, words, steerer):
    with pytest.raises(error, match=words):
        logprobs(steerer, [Continuation(prefix, tokens)])


def search(steerer, method, seed=0):
    """Its answer passes every window and the long RoPE threshold, and so do its forks."""

    def letters(prompt, response):
        return sum(map(ord, response)) % 101

    return steerer.generate("Hi", method=method, reward=letters, min_tokens=30, max_tokens=30, seed=seed)


def on_stock(monkeypatch):
    def refuse(*_):
        raise UnsupportedError("the test says so")

    monkeypatch.setattr(workers, "proven_runner", refuse)


@pytest.mark.parametrize("method", [Replacement(period=7), Darwin(period=7, cycles=2)])
def test_a_search_on_the_pool_equals_one_on_stock_transformers(method, steerer, reward, tokenizer, monkeypatch):
    on_stock(monkeypatch)
    stock = Steerer(tiny.policy(), tokenizer=tokenizer)
    stock_reward = RewardModel(tiny.classifier(), tokenizer=tokenizer)
    for seed in range(2):
        ours = steerer.generate(PROMPTS[1], method=method, reward=reward, max_tokens=30, seed=seed)
        theirs = stock.generate(PROMPTS[1], method=method, reward=stock_reward, max_tokens=30, seed=seed)
        assert (ours.stats.backend, theirs.stats.backend) == ("pool", "stock")
        assert ours.token_ids == theirs.token_ids
        assert ours.reward == pytest.approx(theirs.reward, abs=1e-3)


@pytest.mark.parametrize("name", ["sinks", "gemma4", "long-rope", "hybrid", "qwen3.5", "bamba"])
def test_forks_and_evictions_change_no_answer(name, tokenizer, monkeypatch):
    pooled = Steerer(tiny.policy(name), tokenizer=tokenizer)
    on_stock(monkeypatch)
    method = Replacement(n=3, keep=1, period=7)
    expected = search(Steerer(tiny.policy(name), tokenizer=tokenizer), method).token_ids
    roomy = search(pooled, method)
    worker = pooled.backend.worker
    worker.engine.call(lambda: worker.set_limit(56))
    cramped = search(pooled, method)
    assert roomy.token_ids == cramped.token_ids == expected
    assert worker.pool_bytes <= 56 * worker.slot_bytes


@pytest.mark.parametrize(
    ("method", "allowance"), [(Replacement(period=7), 1.3), (Darwin(period=7, cycles=2), 1.3), (DeAL(lookahead=4), 2)]
)
def test_a_recurrent_model_computes_about_as_many_tokens_as_a_dense_one(method, allowance, tokenizer):
    """A dense model computes at least the tokens that are new to the cache."""
    steerer = Steerer(tiny.policy("qwen3.5"), tokenizer=tokenizer)
    worker, runs = steerer.backend.worker, []
    run = worker.runner.run
    worker.runner.run = lambda step: runs.append(step) or run(step)
    computed = search(steerer, method).stats.policy_computed
    new_to_the_cache = sum(slot != 0 for step in runs for slot in step.writes)
    assert new_to_the_cache <= computed <= allowance * new_to_the_cache


def test_a_prompt_longer_than_a_step_is_read_in_chunks(tokenizer):
    model = tiny.policy(max_position_embeddings=4096)
    prompt = " ".join(str(number) for number in range(700))
    result = Steerer(model, tokenizer=tokenizer).generate(prompt, temperature=0, max_tokens=8)
    assert result.stats.prompt_tokens > 2048
    assert result.token_ids == reference.greedy(model, reference.chat_ids(tokenizer, prompt), 8)


def test_the_proof_catches_a_model_that_mixes_tokens_outside_attention(tokenizer):
    model = tiny.policy()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out.cumsum(1))
    assert Steerer(model, tokenizer=tokenizer).backend.name == "stock"


@pytest.mark.skipif(not can_pack(torch.device("cpu"), torch.float32), reason="needs an x86 processor")
@pytest.mark.parametrize("kernels", [True, False])
def test_packed_layers_are_used_with_and_without_our_kernels(kernels, tokenizer, monkeypatch):
    if not kernels:
        monkeypatch.setattr("rewardsteer.engine.cpu.products.openmp_function", lambda _: None)
    model = tiny.policy()
    steerer = Steerer(model, tokenizer=tokenizer)
    assert "PackedLinear" in {type(module).__name__ for module in steerer.backend.worker.runner.model.model.modules()}
    expected = reference.greedy(model, reference.chat_ids(tokenizer, "Hi"), 20)
    assert steerer.generate("Hi", temperature=0, max_tokens=20).token_ids == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_on_the_pool(dtype, policy_folder):
    result = Steerer(policy_folder, dtype=dtype).generate("Hi", max_tokens=5, min_tokens=5)
    assert (result.stats.backend, len(result.token_ids)) == ("pool", 5)


def test_smollm2_equals_stock_generate(smol, smol_model, smol_tokenizer):
    prompts = ["Name three rivers.", "Explain photosynthesis to a child. 🌱"]
    expected = [reference.greedy(smol_model, reference.chat_ids(smol_tokenizer, prompt), 32) for prompt in prompts]
    results = smol.batch(prompts, temperature=0, max_tokens=32)
    assert [result.token_ids for result in results] == expected
    assert [result.text for result in results] == smol_tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_smollm2_as_a_reward_equals_a_stock_forward_pass(smol_tokenizer):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(SMOL, num_labels=1, dtype=torch.float32)
    expected = [reference.chat_score(model, smol_tokenizer, PROMPTS[1], response) for response in RESPONSES]
    assert RewardModel(model).score(PROMPTS[1], RESPONSES) == pytest.approx(expected, abs=1e-3)


@pytest.mark.hub
def test_gpt2_continues_raw_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, prompt = "openai-community/gpt2", "The capital of France is"
    tokenizer = AutoTokenizer.from_pretrained(name)
    expected = reference.greedy(AutoModelForCausalLM.from_pretrained(name), tokenizer.encode(prompt), 12)
    result = Steerer(name, dtype="float32").generate(prompt, temperature=0, max_tokens=12)
    assert (result.token_ids, result.text) == (expected, tokenizer.decode(expected))
