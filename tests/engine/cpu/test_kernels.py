"""The CPU kernels against plain torch, with wide and narrow vectors."""

import functools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DebertaV2Config, DebertaV2ForSequenceClassification
from transformers.models.llama import modeling_llama

from rewardsteer import RewardModel, Steerer
from rewardsteer.engine.cpu.products import can_pack
from support import SMOL, reference, tiny
from support.attention import check, random_step

pytest.importorskip("llvmlite")
from rewardsteer.engine.cpu import attention_kernel, compiling, elementwise, encoder_attention, matmul, panels, vectors
from rewardsteer.engine.cpu.attention import NativeAttention
from rewardsteer.engine.cpu.disentangled_attention import DisentangledAttention, disentangled_layers

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
LONG = "A prompt that runs well past a window of sixteen tokens."
WIDE = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module", params=[8, 16])
def lanes(request):
    """LLVM splits vectors that are too wide for the processor."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (attention_kernel, compiling, encoder_attention, matmul, panels, vectors):
            patch.setattr(module, "lanes", lambda: request.param)
        forget_kernels()
        yield request.param
    forget_kernels()


def forget_kernels():
    for kernel in (
        attention_kernel.attention_kernel,
        encoder_attention._kernel,
        matmul._product_kernel,
        elementwise._norm_kernel,
        elementwise._gate_kernel,
        elementwise._rotary_kernel,
    ):
        kernel.cache_clear()


@DTYPES
@pytest.mark.parametrize(
    ("shape", "softcap"),
    [((9, 3, 64), None), ((2, 2, 96), 2.0), ((8, 1, 128), None), ((7, 1, 32), None), ((16, 8, 128), None)],
)
@settings(max_examples=12)
@given(
    st.integers(0, 999),
    st.sampled_from([1, 2, 9]),
    st.sampled_from([3, 70, 700]),
    st.sampled_from([[1], [1, 2, 20]]),
    st.sampled_from([None, 5, 200]),
)
def test_attention(lanes, dtype, shape, softcap, seed, runs, longest, sizes, window):
    step, slots = random_step(random.Random(seed), runs, longest, sizes)
    writes = torch.tensor([*step.writes, *[0] * (seed % 3)])
    attention = NativeAttention(step.runs, writes)
    check(attention, step, slots, shape, window, softcap, len(writes), dtype, "cpu", sinks=shape[0] == 8)


@DTYPES
@settings(max_examples=10)
@given(st.lists(st.integers(1, 150), min_size=1, max_size=3))
def test_an_encoders_attention_equals_torchs_whatever_the_padding(lanes, dtype, lengths):
    torch.manual_seed(len(lengths))
    width = max(lengths)
    q, k, v = torch.randn(3, len(lengths), width, 3, 64).to(dtype).transpose(2, 3)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None, None, None]).expand(-1, 1, width, -1)
    attend = functools.partial(encoder_attention.encoder_attention, torch.nn.Module(), is_causal=False)
    ours, _ = attend(q, k, v, mask)
    plain = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask).transpose(1, 2)
    torch.testing.assert_close(ours.float(), plain, rtol=1e-4 if dtype == torch.float32 else 2**-7.9, atol=2e-4)
    alone, _ = attend(*(part[:1, :, : lengths[0]] for part in (q, k, v)))
    assert torch.equal(alone, ours[:1, : lengths[0]])
    banded = mask & torch.ones(width, width, dtype=torch.bool).triu(-200).tril(2)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, banded).transpose(1, 2)
    torch.testing.assert_close(attend(q, k, v, banded)[0], expected, rtol=0.02, atol=0.02)


@DTYPES
@pytest.mark.parametrize("rows", [1, 11, 700])
def test_small_operators_round_once(lanes, dtype, rows):
    torch.manual_seed(rows)
    x, weight = (torch.randn(1, rows, 384) * torch.logspace(-4, 2, rows)[:, None]).to(dtype), torch.randn(384).to(dtype)
    cos, sin = torch.randn(2, 1, rows, 64).to(dtype)
    heads = x[..., 64:256].unflatten(-1, (3, 64)).transpose(1, 2)
    first, second = x.float().chunk(2, -1)
    for ours, plain in [
        (elementwise.normalise(x, weight, 1e-5), torch.rms_norm(x.float(), (384,), weight.float(), 1e-5)),
        (elementwise.gate(x), torch.nn.functional.silu(first) * second),
        (
            elementwise.rotate(heads, cos, sin),
            modeling_llama.apply_rotary_pos_emb(heads.float(), heads.float(), cos.float(), sin.float())[0],
        ),
    ]:
        assert ours.dtype == dtype
        torch.testing.assert_close(ours.float(), plain, rtol=1e-5 if dtype == torch.float32 else 2**-7.9, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "origin"), [(torch.float32,) * 2, (torch.float32, torch.bfloat16), (torch.bfloat16,) * 2], ids=str
)
@settings(max_examples=40)
@given(st.integers(1, 50), st.sampled_from([2, 48, 576]), st.sampled_from([1, 32, 260]), st.booleans())
def test_products(lanes, dtype, origin, rows, inputs, outputs, has_bias):
    if not matmul.suits(dtype, inputs):
        pytest.skip("this processor leaves it to oneDNN")
    torch.manual_seed(rows)
    weight, bias = (
        torch.randn(inputs, outputs).T.to(origin).to(dtype),
        torch.randn(outputs).to(dtype) if has_bias else None,
    )
    x, multiply = torch.randn(1, rows, inputs).to(dtype), matmul.NativeMultiplier([weight], bias, dtype)
    plain = torch.nn.functional.linear(x.double(), weight.double(), bias if bias is None else bias.double())
    torch.testing.assert_close(multiply(x).double(), plain, rtol=1e-5 if dtype == torch.float32 else 2**-7.9, atol=1e-4)
    assert torch.equal(multiply.rows(torch.arange(outputs)), weight)
    assert multiply._panels.nbytes == multiply._width * inputs * origin.itemsize
    assert torch.equal(multiply(x[:, -1:]), multiply(x)[:, -1:])  # A row's neighbours do not change it.


@pytest.mark.parametrize("name", tiny.POOLED)
def test_every_architecture_equals_stock_on_the_kernels(name, tokenizer, caplog):
    policy = tiny.policy(name, **WIDE)
    for parameter in (value for key, value in policy.named_parameters() if "norm" in key):
        parameter.data.uniform_(0.5, 2)
    steerer = Steerer(policy, tokenizer=tokenizer)
    expected = reference.greedy(policy, reference.chat_ids(tokenizer, LONG), 20)
    assert steerer.generate(LONG, temperature=0, max_tokens=20).token_ids == expected
    assert "attention kernel" in steerer.backend.path and "slower path" not in caplog.text


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gemma", "gemma2", "gpt2", "opt", "gpt-neox", "mixtral"])
def test_a_reward_gets_the_kernels_that_equal_its_layers(name, tokenizer):
    scorer = tiny.classifier(name, **WIDE)
    reward = RewardModel(scorer, tokenizer=tokenizer)
    expected = [reference.chat_score(scorer, tokenizer, LONG, "Yes.")]
    assert reward.score(LONG, ["Yes."]) == pytest.approx(expected, abs=1e-3)
    modules = list(reward.classifier.worker.runner.model.model.modules())
    kinds = {type(module).__name__ for module in modules}
    assert ("FusedNorm" in kinds) == (name in ("llama", "mistral", "qwen3", "mixtral"))
    assert ("FusedMlp" in kinds) == (name in ("llama", "mistral", "qwen3") and can_pack(scorer.device, scorer.dtype))
    attention = next(module for module in modules if hasattr(module, "pool_layer"))
    rotary = type(attention).forward.__globals__.get("apply_rotary_pos_emb")
    assert isinstance(rotary, functools.partial) == (name not in ("gpt2", "opt"))
    assert not isinstance(modeling_llama.apply_rotary_pos_emb, functools.partial)


def test_an_encoder_runs_on_the_attention_kernel(tokenizer, monkeypatch):
    model = tiny.classifier("bert", hidden_size=128)
    model.set_attn_implementation("sdpa")
    reward = RewardModel(model, tokenizer=tokenizer, format="response")
    answers = ["Yes, gladly.", "Yes, I do."]
    expected = [reference.logits(model, tokenizer.encode(answer)).item() for answer in answers]
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fail)
    assert reward.score("Hi", answers) == pytest.approx(expected, abs=1e-4)
    assert model.config._attn_implementation == "sdpa"


def fail(*_):
    raise RuntimeError("the test says so")


@pytest.mark.parametrize(
    ("target", "path"),
    [
        ("elementwise.rotate", "attention kernel"),
        ("attention.NativeAttention.__call__", "fused layers, torch attention"),
    ],
)
def test_a_kernel_that_fails_is_given_up_alone_with_a_warning(target, path, tokenizer, monkeypatch, caplog):
    model = tiny.policy(**WIDE)
    Steerer(model, tokenizer=tokenizer)  # A stand-in that fails its own trial is left out with no harm done.
    monkeypatch.setattr(f"rewardsteer.engine.cpu.{target}", fail)
    steerer = Steerer(model, tokenizer=tokenizer)
    assert steerer.backend.path.endswith(f"products, {path}") and "the test says so" in caplog.text
    expected = reference.greedy(model, reference.chat_ids(tokenizer, "Hi"), 8)
    assert steerer.generate("Hi", temperature=0, max_tokens=8).token_ids == expected


@pytest.mark.skipif(not can_pack(torch.device("cpu"), torch.float32), reason="needs an x86 processor")
def test_products_that_fail_make_way_for_onednns(tokenizer, monkeypatch, caplog):
    class Wrong(matmul.NativeMultiplier):
        def __call__(self, x):
            return -super().__call__(x)

    monkeypatch.setattr(matmul, "NativeMultiplier", Wrong)
    model = tiny.policy(tie_word_embeddings=True, **WIDE)
    steerer = Steerer(model, tokenizer=tokenizer)
    assert steerer.backend.path == "oneDNN products, fused layers, attention kernel"
    assert "without packed products" in caplog.text
    prompt = "A prompt whose length is not one of the usual ones."
    expected = reference.greedy(model, reference.chat_ids(tokenizer, prompt), 8)
    assert steerer.generate(prompt, temperature=0, max_tokens=8).token_ids == expected


@pytest.mark.hub
def test_in_bfloat16_a_batch_does_not_change_an_answer():
    if not matmul.suits(torch.bfloat16, 2):
        pytest.skip("this processor leaves bfloat16 to oneDNN")
    steerer, options = Steerer(SMOL, device="cpu", dtype="bfloat16"), {"max_tokens": 100, "min_tokens": 100, "seed": 0}
    prompts = [f"Tell story number {number}." + " Go on." * number for number in range(16)]
    together = steerer.batch(prompts, **options)
    for index in (0, 9, 15):
        steerer.backend.engine.empty_caches()
        assert steerer.generate(prompts[index], **options).token_ids == together[index].token_ids


def deberta(**changes):
    torch.manual_seed(0)
    settings = {
        "vocab_size": len(tiny.tokenizer()),
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "intermediate_size": 64,
        "pooler_hidden_size": 64,
        "num_labels": 1,
        "initializer_range": 0.2,
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "position_buckets": 16,
        "position_biased_input": False,
        "norm_rel_ebd": "layer_norm",
    }
    return DebertaV2ForSequenceClassification(DebertaV2Config(**settings | changes)).eval()


@DTYPES
@pytest.mark.parametrize("changes", [{}, {"position_buckets": -1, "max_relative_positions": 9}])
@settings(max_examples=8)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=3))
@torch.inference_mode()
def test_disentangled_attention_equals_debertas_whatever_the_padding(lanes, dtype, changes, lengths):
    encoder = deberta(**changes).deberta.encoder.to(dtype)
    [layer, _] = disentangled_layers(encoder, dtype)
    hidden = torch.randn(len(lengths), max(lengths), 64).to(dtype)
    is_text = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    inputs = {"attention_mask": encoder.get_attention_mask(is_text.long()), "relative_pos": encoder.get_rel_pos(hidden)}
    embeddings = encoder.get_rel_embedding()
    ours, _ = DisentangledAttention(layer)(hidden, **inputs, rel_embeddings=embeddings)
    plain, _ = layer.float()(hidden.float(), **inputs, rel_embeddings=embeddings.float())
    torch.testing.assert_close(
        ours[is_text].float(), plain[is_text], rtol=0, atol=1e-4 if dtype.itemsize == 4 else 0.15
    )


@pytest.mark.parametrize(
    ("changes", "is_served"), [({}, True), ({"share_att_key": False}, False), ({"pos_att_type": ["c2p"]}, False)]
)
def test_a_deberta_reward_scores_as_the_stock_model_does(changes, is_served, caplog):
    model, tokenizer = deberta(**changes), tiny.tokenizer(None)
    reward = RewardModel(model, tokenizer=tokenizer, format="response")
    texts = ["Hi.", LONG, LONG * 5, LONG * 5 + "More."]
    with torch.inference_mode():
        plain = [model(torch.tensor([tokenizer.encode(text)])).logits.item() for text in texts]
    assert reward.score("Go", texts) == pytest.approx(plain, abs=1e-3)
    forwards = [module.forward for module in reward.classifier.worker.model.modules()]
    assert any(isinstance(forward, DisentangledAttention) for forward in forwards) == is_served
    assert not any("forward" in vars(module) for module in model.modules()) and not caplog.records
