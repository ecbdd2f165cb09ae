"""Multimodal, quantised and custom checkpoints, and weights that are saved in another dtype."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from rewardsteer import InputError, ModelError, Steerer
from rewardsteer.backends.checkpoint import PolicyCheckpoint
from support import reference, tiny

TEXT = tiny.POOLED["llama"][1] | {"head_dim": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
MULTIMODAL = {
    "mistral3": lambda: tf.Mistral3Config(text_config=dict(TEXT), vision_config=dict(TOWER), image_token_index=259),
    "qwen2.5-vl": lambda: tf.Qwen2_5_VLConfig(text_config=TEXT | MROPE, vision_config=QWEN_TOWER),
    "qwen3-vl": lambda: tf.Qwen3VLConfig(text_config=TEXT | MROPE, vision_config=QWEN_TOWER),
    "gemma3": lambda: tf.Gemma3Config(text_config=dict(TEXT), vision_config=TOWER, initializer_range=0.15),
}


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_side_of_a_multimodal_checkpoint_is_a_policy(name, tokenizer, tmp_path):
    torch.manual_seed(0)
    folder = tiny.save(tf.AutoModelForImageTextToText.from_config(MULTIMODAL[name]()).bfloat16(), tmp_path)
    model = tf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = reference.greedy(model, reference.chat_ids(tokenizer, "Hi"), 12)
    for source in (folder, model):
        steerer = Steerer(source, tokenizer=tokenizer, dtype="float32")
        assert steerer.generate("Hi", temperature=0, max_tokens=12).token_ids == expected
        assert steerer.backend.name == "pool"
    kept = dict(PolicyCheckpoint(folder).load().named_parameters())
    assert all("language_model" in name or "lm_head" in name for name in kept)


@pytest.mark.parametrize("name", ["gemma", "gpt2", "mixtral"])
@pytest.mark.parametrize(("saved", "wanted"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_weights_in_another_dtype_load_as_transformers_loads_them(name, saved, wanted, tmp_path):
    folder = tiny.save(tiny.policy(name).to(saved), tmp_path)
    stock = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=wanted)
    expected = dict((*stock.named_parameters(), *stock.named_buffers()))
    checkpoint = PolicyCheckpoint(folder, device="cpu", dtype=wanted)
    for model in (checkpoint.load(), checkpoint.load_packed()):
        found = dict((*model.named_parameters(), *model.named_buffers()))
        for key, values in expected.items():
            torch.testing.assert_close(found[key].clone(), values, rtol=0, atol=0)


def test_a_file_of_mixed_dtypes_loses_nothing(tmp_path):
    folder = tiny.save(tiny.policy().bfloat16(), tmp_path)
    path = Path(folder, "model.safetensors")
    exact = torch.linspace(0.9, 1.1, 48)
    save_file({name: value.clone() for name, value in load_file(path).items()} | {"model.norm.weight": exact}, path)
    assert torch.equal(PolicyCheckpoint(folder, device="cpu", dtype="float32").load().model.norm.weight, exact)


def test_a_checkpoint_in_fp8_loads(tokenizer, tmp_path):
    model = tiny.policy(hidden_size=96)
    folder = tiny.save(model, tmp_path)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            weights[f"{name}.weight"] = (layer.weight.detach() * 64).to(torch.float8_e4m3fn)
            weights[f"{name}.weight_scale_inv"] = torch.full([size // 32 for size in layer.weight.shape], 1 / 64)
            layer.weight.data = weights[f"{name}.weight"].float() / 64
    save_file(weights, Path(folder, "model.safetensors"))
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    expected = reference.greedy(model, reference.chat_ids(tokenizer, "Hi"), 12)
    steerer = Steerer(folder, device="cpu", dtype="float32")
    assert steerer.generate("Hi", temperature=0, max_tokens=12).token_ids == expected


@pytest.mark.parametrize(
    ("method", "options", "error", "message"),
    [
        ("aqlm", {}, ModelError, "quantised with aqlm, and needs a package .*pip install aqlm"),
        ("exl9", {}, ModelError, "quantised with exl9, which transformers cannot read"),
        ("awq", {"quantize": "int4", "device": "cpu"}, InputError, "quantised already"),
    ],
)
def test_a_quantised_checkpoint_that_cannot_load_says_why(method, options, error, message, tmp_path):
    folder = tiny.save(tiny.policy(), tmp_path)
    edit_config(folder, quantization_config={"quant_method": method})
    with pytest.raises(error, match=message):
        Steerer(folder, **options)


@pytest.mark.parametrize("changes", [{"architectures": ["OwnForCausalLM"]}, {"model_type": "own"}])
def test_trust_is_not_advised_when_it_is_given(changes, tmp_path):
    folder = tiny.save(tiny.policy(), tmp_path)
    edit_config(folder, **changes)
    with pytest.raises(ModelError) as error:
        Steerer(folder, trust_remote_code=True)
    assert "trust_remote_code" not in str(error.value)


def test_a_repository_with_tekken_json_loads_beside_mistral_common(tmp_path):
    common = pytest.importorskip("mistral_common")
    folder = tiny.save(tiny.policy("mistral"), tmp_path)
    Path(folder, "tekken.json").symlink_to(next(Path(common.__file__).parent.rglob("tekken*.json")))
    assert len(Steerer(folder).generate("Hi", min_tokens=3, max_tokens=3).token_ids) == 3
