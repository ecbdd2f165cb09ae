"""Integer weights: the kernels against plain arithmetic, and whole models against stock transformers."""

import functools
import subprocess
import sys

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardsteer import DeAL, InputError, RewardModel, Steerer
from rewardsteer.backends.base import Row
from rewardsteer.backends.checkpoint import PolicyCheckpoint, check_quantizable
from rewardsteer.core import event_loop
from rewardsteer.core.decoding import Decoding
from rewardsteer.core.lease import CacheLease
from rewardsteer.engine.cpu.packed_layers import PackedWeight
from rewardsteer.engine.cpu.packing import pack, products_of
from rewardsteer.engine.cpu.products import has_kernels
from rewardsteer.engine.model import private_copy
from support import SMOL, reference, tiny

if not has_kernels():
    pytest.skip("needs our kernels", allow_module_level=True)
from rewardsteer.engine.cpu import compiling, integer_matmul, panels, rounding, vectors

WIDE = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
# The feature that each way needs, at each width. LLVM splits a vector that is too wide, but not an intrinsic.
WAYS = {("VNNI", 16): "avx512vnni", ("VNNI", 8): "avxvnni", ("AVX2", 16): "avx512bw", ("AVX2", 8): "avx2"}
WAYS |= {("portable", 8): None}


@pytest.fixture(scope="class", params=WAYS, ids=str)
def instructions(request):
    name, lanes = request.param
    if WAYS[request.param] and not compiling.has_feature(WAYS[request.param]):
        pytest.skip("this processor lacks them")
    with pytest.MonkeyPatch.context() as patch:
        for module in (integer_matmul, panels, rounding, vectors):
            patch.setattr(module, "lanes", lambda: lanes)
        patch.setattr(integer_matmul, "byte_instructions", lambda: name)
        # Fresh caches, so that the kernels of this processor's own way stay compiled for the other tests.
        for kernel in ("_product_kernel", "block_kernel"):
            patch.setattr(integer_matmul, kernel, functools.cache(getattr(integer_matmul, kernel).__wrapped__))
        yield


def rounded(x):
    groups = x.float().unflatten(-1, (-1, 32))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return ((groups.double() * (torch.tensor(127.0) / peaks)).round() * peaks / 127).flatten(-2)


class TestKernels:
    @pytest.mark.parametrize(("bits", "dtype"), [(4, torch.bfloat16), (8, torch.float32)], ids=str)
    @settings(max_examples=15)
    @given(st.integers(1, 20), st.sampled_from([32, 576]), st.sampled_from([1, 64, 260]), st.booleans())
    def test_a_product_is_that_of_the_rounded_values(
        self, instructions, bits, dtype, rows, inputs, outputs, is_extreme
    ):
        torch.manual_seed(rows)
        weight = torch.randn(outputs, inputs)
        x = torch.randn(1, rows, inputs) * torch.logspace(-3, 3, rows)[:, None]
        if is_extreme:  # The largest sums that there can be, which 16 bits must hold.
            weight = torch.ones_like(weight).index_fill(1, torch.arange(0, inputs, 32), -1.01)
            x = torch.ones_like(x)
        x = x.to(dtype)
        bias = torch.randn(outputs).to(dtype)
        multiply = integer_matmul.IntegerMultiplier(list(weight.split(32)), bias, dtype, bits)
        held = multiply.rows(torch.arange(outputs)).double()
        error = (multiply(x) - (rounded(x) @ held.T + bias)).abs()
        size = rounded(x).abs() @ held.abs().T + bias.abs()
        assert (error <= (1e-6 if dtype == torch.float32 else 2**-7) * size).all()
        assert torch.equal(multiply(x[:, -1:]), multiply(x)[:, -1:])  # A row's neighbours do not change it.


@pytest.mark.parametrize(("bits", "kind"), [(4, "Q4_0"), (8, "Q8_0")])
def test_weights_are_rounded_more_closely_than_llama_cpp_rounds_them(bits, kind):
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(5.0).sample((64, 1024))
    theirs = gguf.dequantize(
        gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind]), gguf.GGMLQuantizationType[kind]
    )
    ours = integer_matmul.IntegerMultiplier([weight], None, torch.float32, bits).rows(torch.arange(64))
    assert (ours - weight).norm() < (torch.tensor(theirs) - weight).norm()


def test_zeros_stay_zeros_and_nan_is_not_lost():
    weight = torch.cat([torch.zeros(32, 64), torch.ones(32, 64)])
    x = torch.stack([torch.zeros(64), torch.ones(64), torch.ones(64).index_fill(0, torch.tensor([3]), torch.nan)])
    out = integer_matmul.IntegerMultiplier([weight], None, torch.float32, 8)(x)
    assert not out[0].any() and not out[1, :32].any() and out[2].isnan().all()
    assert out[1, 32:].tolist() == pytest.approx([64] * 32, rel=1e-3)


def with_the_same_weights(model, bits):
    """A stock model that holds what `model`'s weights are rounded to."""
    packed, plain = private_copy(model), private_copy(model)
    pack(packed, bits)
    for name, parameter in plain.named_parameters():
        parameter.data = packed.get_parameter(name).clone()
    return packed, plain


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "sinks", "hybrid", "mamba", "bert"])
def test_a_quantised_model_computes_what_stock_does_with_the_rounded_weights(name):
    sizes = {"llama": WIDE, "mixtral": WIDE, "sinks": WIDE}.get(name, {"hidden_size": 96 if name == "hybrid" else 64})
    model = (tiny.classifier if name == "bert" else tiny.policy)(name, **sizes)
    packed, plain = with_the_same_weights(model, 4)
    tokens = torch.arange(20, 40)[None]
    with torch.inference_mode():
        ours, stock = (each(tokens, use_cache=False).logits for each in (packed, plain))
    errors = (ours - stock).norm(dim=-1) / stock.norm(dim=-1)
    assert errors.median() < 0.1  # What is left comes from rounding the activations.
    assert products_of(packed).most_common(1)[0][0] == "int4 products"
    assert not any(isinstance(weight, PackedWeight) for weight in model.parameters())


@pytest.mark.parametrize("name", ["llama", "mixtral", "sinks"])
def test_no_weight_is_unpacked_while_generating(name, tokenizer):
    steerer = Steerer(tiny.policy(name, tie_word_embeddings=True, **WIDE), tokenizer=tokenizer, quantize="int8")
    worker = steerer.backend.worker
    for weight in (worker.runner.model.model if steerer.backend.name == "pool" else worker.model).parameters():
        if isinstance(weight, PackedWeight):
            weight.unpack = None
    assert len(steerer.generate("Hi", min_tokens=4, max_tokens=4).token_ids) == 4


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_batch_changes_no_answer_and_deal_is_the_plain_algorithm(quantize, tokenizer):
    steerer = Steerer(tiny.policy(**WIDE), tokenizer=tokenizer, quantize=quantize)
    assert steerer.backend.path == f"{quantize} products, fused layers, attention kernel"
    prompts = [f"Story {number}." + " Go on." * number for number in range(9)]
    together = steerer.batch(prompts, max_tokens=20, seed=0)
    steerer.backend.engine.empty_caches()
    assert steerer.generate(prompts[7], max_tokens=20, seed=0).token_ids == together[7].token_ids

    def continued(answers, count):
        """Each from an empty cache, and alone."""
        for answer in answers:
            steerer.backend.engine.empty_caches()
            row = Row((*ids, *answer), Decoding(count, temperature=0, report_top=3))
            with CacheLease() as lease:
                yield event_loop.run(steerer.backend.generate([row], lease, lease.policy))[0]

    def odds(answer):
        return list(next(continued([answer], 1)).logprobs[0].top.items())

    def rollouts(answers, count):
        count = min(count, 8 - len(answers[0]))
        return (
            [[*a, *more.tokens] for a, more in zip(answers, continued(answers, count), strict=True)]
            if count
            else answers
        )

    def reward(_, text):
        return sum(map(str.isalpha, text))

    def rewards(answers):
        return [reward("", tokenizer.decode(answer, skip_special_tokens=True)) for answer in answers]

    ids = reference.chat_ids(tokenizer, "Hi")
    result = steerer.generate("Hi", method=DeAL(3, 3, 2.0), reward=reward, max_tokens=8)
    assert result.token_ids == reference.deal(odds, rollouts, rewards, lambda answer: len(answer) == 8, 3, 3, 2.0)
    assert any(event["event"] == "turn" for event in result.trace)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_reward_can_be_quantised(name, tokenizer):
    model = tiny.classifier(name, **(WIDE if name == "llama" else {"hidden_size": 64}))
    exact, ours = (RewardModel(model, tokenizer=tokenizer, quantize=quantize) for quantize in (None, "int8"))
    answers = ["Yes.", "No, never.", "It depends on the day."]
    assert ours.score("Hi", answers) == pytest.approx(exact.score("Hi", answers), abs=0.2)
    assert ours.classifier.path.startswith("int8 products")


def test_a_model_that_is_mostly_left_unquantised_says_so(tokenizer, caplog):
    Steerer(tiny.policy(), tokenizer=tokenizer, quantize="int4")
    assert "of the weights of LlamaForCausalLM are quantised" in caplog.text


def test_what_cannot_be_quantised_is_refused_before_loading(monkeypatch):
    for options, message in [
        ({"quantize": "int3"}, "use int8 or int4"),
        ({"quantize": "int4", "dtype": "float16", "device": "cpu"}, "does not compute in float16"),
        ({"quantize": "int4", "base_url": "http://127.0.0.1:1"}, "on a server"),
    ]:
        with pytest.raises(InputError, match=message):
            Steerer("no/model", **options)
    with pytest.raises(InputError, match="set the device to cpu"):
        check_quantizable(torch.device("cuda"), None)
    monkeypatch.setattr("rewardsteer.engine.cpu.products.openmp_function", lambda _: None)
    with pytest.raises(InputError, match="run on Linux"):
        Steerer("no/model", quantize="int4", device="cpu")


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.01), ("int4", 0.5)])
def test_smollm2_stays_close_to_itself(quantize, most, smol_model, smol_tokenizer):
    text = "The river rose in the night, and by morning the market square lay under a foot of brown water. " * 2
    tokens = smol_tokenizer(text, return_tensors="pt").input_ids
    model = PolicyCheckpoint(SMOL, device="cpu", quantize=quantize).load_packed()
    with torch.inference_mode():
        ours, exact = (each(tokens).logits[0].float().log_softmax(-1) for each in (model, smol_model))
    assert (exact.exp() * (exact - ours)).sum(-1).mean() < most


GROWTH = """
import sys
from pathlib import Path
from rewardsteer.backends.checkpoint import PolicyCheckpoint

def kilobytes(name):
    return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if name in line)

for folder in sys.argv[1:]:  # The first is tiny, and pays for the imports and the kernels.
    checkpoint = PolicyCheckpoint(folder, device="cpu", dtype="float32")
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    model = checkpoint.load_packed()
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.hub
def test_loading_holds_the_weights_once(smol_model, policy_folder):
    growth = subprocess.run([sys.executable, "-c", GROWTH, policy_folder, SMOL], capture_output=True, check=True).stdout
    assert int(growth) < 1.4 * 2 * smol_model.num_parameters()  # They are saved in bfloat16, and stay in it.
