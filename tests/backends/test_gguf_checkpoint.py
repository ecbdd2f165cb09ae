import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rewardsteer import ModelError, RewardModel, Steerer
from rewardsteer.backends.gguf_checkpoint import GgufCheckpoint
from support import reference, tiny
from support.llama_server import write_gguf

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def write(tokenizer, tmp_path, monkeypatch):
    """Writes a model, after `extra` has had the writer, with its matrices as `kind`."""

    def write(model, extra=lambda writer: None, kind=gguf.GGMLQuantizationType.F32):
        class Writer(gguf.GGUFWriter):
            def add_tensor(self, name, tensor):
                own = kind if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
                super().add_tensor(name, gguf.quantize(tensor, own), raw_dtype=own)

            def write_header_to_file(self):
                extra(self)
                super().write_header_to_file()

        monkeypatch.setattr(gguf, "GGUFWriter", Writer)
        return write_gguf(model, tokenizer, tmp_path / "tiny.gguf")

    return write


def assert_answers_as(model, path, tokenizer):
    steerer = Steerer(path, tokenizer=tokenizer, dtype="float32")
    expected = reference.greedy(model, reference.chat_ids(tokenizer, "Hello there"), 24)
    assert steerer.generate("Hello there", temperature=0, max_tokens=24).token_ids == expected
    assert steerer.backend.name == "pool"


@pytest.mark.parametrize("tied", [True, False])
def test_a_file_answers_as_the_model_that_was_written(tied, write, tokenizer):
    model = tiny.policy(tie_word_embeddings=tied)
    assert_answers_as(model, write(model), tokenizer)


def test_llama_3s_rotary_factors_are_applied(write, tokenizer):
    model = tiny.policy(rope_parameters=dict(LLAMA3))
    factors = tiny.policy().model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    assert_answers_as(
        model, write(model, lambda file: file.add_tensor("rope_freqs.weight", factors.numpy())), tokenizer
    )


def test_linear_rotary_scaling_is_applied(write, tokenizer):
    def scale(file):
        file.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        file.add_rope_scaling_factor(8.0)

    model = tiny.policy(rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0})
    assert_answers_as(model, write(model, scale), tokenizer)


def test_4_bit_weights_keep_their_values_in_int4(write, tokenizer):
    path = write(tiny.policy(hidden_size=96), kind=gguf.GGMLQuantizationType.Q4_0)
    stock = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    ours = GgufCheckpoint(path, tokenizer, "cpu", "float32", quantize="int4").load_packed()
    for name in ("model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.down_proj.weight"):
        torch.testing.assert_close(ours.get_parameter(name).clone(), stock.get_parameter(name), rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gemma2", "gemma3", "phi3"])
def test_other_architectures_get_the_weights_that_transformers_gives_them(name, tokenizer, tmp_path):
    sizes = {"block_count": 1, "embedding_length": 32, "feed_forward_length": 32, "head_count": 2, "head_count_kv": 2}
    names = gguf.TensorNameMap(gguf.MODEL_ARCH[name.upper()], 1)

    def write(parameters):
        writer = gguf.GGUFWriter(tmp_path / "own.gguf", name)
        for key, size in (sizes | {"vocab_size": 32_064, "context_length": 64}).items():
            getattr(writer, f"add_{key}")(size)
        for key, weight in parameters:
            writer.add_tensor(names.get_name(key, (".weight", ".bias")), torch.randn(weight.shape).numpy())
        for part in ("header", "kv_data", "tensors"):
            getattr(writer, f"write_{part}_to_file")()
        writer.close()

    write([])
    write(
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path, gguf_file="own.gguf")).named_parameters()
    )
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="own.gguf", dtype=torch.float32)
    ours = GgufCheckpoint(tmp_path / "own.gguf", tokenizer, "cpu", "float32").load()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_an_architecture_that_is_not_read_tensor_by_tensor_loads_too(write, tokenizer, monkeypatch):
    monkeypatch.setattr("rewardsteer.backends.gguf_checkpoint.ONE_TO_ONE", ())
    assert_answers_as(tiny.policy(), write(tiny.policy()), tokenizer)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda file: file.add_rope_scaling_type(gguf.RopeScalingType.YARN), "yarn rotary scaling"),
        (lambda file: file.add_tensor("rope_factors_long.weight", np.ones(4, np.float32)), "would ignore"),
        (lambda file: file.add_uint16("split.count", 3), "one of 3 parts"),
    ],
)
def test_what_would_be_read_wrongly_is_refused(extra, message, write, tokenizer):
    with pytest.raises(ModelError, match=message):
        Steerer(write(tiny.policy(), extra), tokenizer=tokenizer)


def test_a_missing_or_broken_file_or_one_given_as_a_reward_gets_one_line(write, tmp_path):
    path = write(tiny.policy())
    with pytest.raises(ModelError, match="only as a policy"):
        RewardModel(path)
    with pytest.raises(ModelError, match="There is no file"):
        Steerer(tmp_path / "none.gguf")
    for content in (path.read_bytes()[:20_000], b"<html>Not found</html>"):
        path.write_bytes(content)
        with pytest.raises(ModelError, match="not a whole GGUF file"):
            Steerer(path)


def test_a_file_brings_its_own_tokenizer_and_template(tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["~~", "~~~"])
    add_merges = gguf.GGUFWriter.add_token_merges  # transformers 5.17 cannot read a list of one.
    monkeypatch.setattr(gguf.GGUFWriter, "add_token_merges", lambda file, _: add_merges(file, ["~ ~", "~~ ~"]))
    model = tiny.policy(vocab_size=len(tokenizer))
    steerer = Steerer(write_gguf(model, tokenizer, tmp_path / "own.gguf"), dtype="float32")
    prompt = "What's  12 + 5, in caf\N{LATIN SMALL LETTER E WITH ACUTE}s?"
    expected = reference.greedy(model, reference.chat_ids(tokenizer, prompt), 8)
    assert steerer.generate(prompt, temperature=0, max_tokens=8).token_ids == expected
