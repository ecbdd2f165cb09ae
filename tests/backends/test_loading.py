import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rewardsteer import InputError, ModelError, RewardModel, Steerer
from support import reference, tiny


def with_lora(model, task):
    torch.manual_seed(1)
    config = LoraConfig(task_type=task, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(model, config).eval()


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_users_model_still_generates_trains_and_saves(dtype, tokenizer, tmp_path):
    model, ids = tiny.policy().train(), reference.chat_ids(tokenizer, "Hi")
    before = {name: value.clone() for name, value in model.state_dict().items()}
    expected, config = reference.greedy(model, ids, 8), model.config.to_dict()
    Steerer(model, tokenizer=tokenizer, dtype=dtype).generate("Hi", max_tokens=4)

    assert reference.greedy(model, ids, 8) == expected
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, "eager")
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert saved.keys() == before.keys() and all(torch.equal(saved[name], before[name]) for name in before)


@pytest.mark.parametrize("saved", [True, False])
def test_a_policy_can_be_an_adapter(saved, policy_folder, tokenizer, tmp_path):
    model, ids = (
        with_lora(AutoModelForCausalLM.from_pretrained(policy_folder), "CAUSAL_LM"),
        reference.chat_ids(tokenizer, "Hi"),
    )
    expected = reference.greedy(model, ids, 12)
    assert expected != reference.greedy(tiny.policy(), ids, 12)
    model.save_pretrained(tmp_path)
    steerer = Steerer(tmp_path if saved else model, dtype="float32")
    assert steerer.generate("Hi", temperature=0, max_tokens=12).token_ids == expected
    assert reference.greedy(model, ids, 12) == expected


@pytest.mark.parametrize("base", ["policy_folder", "reward_folder"])
def test_a_reward_can_be_an_adapter(base, request, tokenizer, tmp_path):
    loaded = AutoModelForSequenceClassification.from_pretrained(request.getfixturevalue(base), num_labels=1)
    model = with_lora(loaded, "SEQ_CLS")
    model.save_pretrained(tmp_path)
    expected = [reference.chat_score(model, tokenizer, "Hi", "Yo")]
    for source in (tmp_path, model):
        assert RewardModel(source, dtype="float32").score("Hi", ["Yo"]) == pytest.approx(expected, abs=1e-3)


def test_a_reward_adapter_without_its_head_is_refused(policy_folder, tmp_path):
    with_lora(AutoModelForCausalLM.from_pretrained(policy_folder), "CAUSAL_LM").save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="without its score head"):
        RewardModel(tmp_path)


def test_a_prompt_learning_adapter_is_refused(tokenizer):
    model = get_peft_model(tiny.policy(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ModelError, match="use a LoRA adapter"):
        Steerer(model, tokenizer=tokenizer)


def test_models_of_the_wrong_kind_are_refused(policy_folder, reward_folder, tokenizer):
    for chat_model in (policy_folder, tiny.policy()):
        with pytest.raises(ModelError, match="no trained score head"):
            RewardModel(chat_model, tokenizer=tokenizer)
    with pytest.raises(ModelError, match="not a causal language model"):
        Steerer(reward_folder)


def test_missing_weights_are_never_made_up(tmp_path):
    weights = Path(tiny.save(tiny.classifier(), tmp_path), "model.safetensors")
    save_file({name: value.clone() for name, value in load_file(weights).items() if "score" not in name}, weights)
    with pytest.raises(ModelError, match=r"no weights for score\.weight"):
        RewardModel(tmp_path)


def test_a_custom_architecture_is_refused_and_its_code_does_not_run(tmp_path):
    folder = tiny.save(tiny.classifier(), tmp_path)
    edit_config(
        folder, architectures=["GatedRewards"], auto_map={"AutoModelForSequenceClassification": "own.GatedRewards"}
    )
    Path(folder, "own.py").write_text("raise SystemExit('ran')")
    with pytest.raises(ModelError, match="GatedRewards, which transformers does not have"):
        RewardModel(folder)


def test_labels_are_checked_before_the_weights_are_read(tmp_path):
    folder = tiny.save(tiny.classifier("bert", num_labels=2, id2label={0: "calm", 1: "rude"}), tmp_path)
    Path(folder, "model.safetensors").unlink()
    with pytest.raises(InputError, match="no label 'toxic': choose one of calm, rude"):
        RewardModel(folder, label="toxic")
    with pytest.raises(InputError, match="several labels"):
        RewardModel(folder)
    with pytest.raises(ModelError, match="Cannot load"):
        RewardModel(folder, label="rude")


def test_a_missing_model_or_tokenizer_gets_one_line(tmp_path):
    tiny.policy().save_pretrained(tmp_path / "bare")
    cases = {tmp_path / "nowhere": "Cannot find a model", tmp_path: "no config.json", tmp_path / "bare": "tokenizer="}
    for source, message in [*cases.items(), (tiny.policy(), "tokenizer=")]:
        with pytest.raises(ModelError, match=message) as error:
            Steerer(source)
        assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("option", "message"), [({"dtype": "int3"}, "Unknown dtype"), ({"device": "cuda:99"}, "not available")]
)
def test_a_bad_dtype_or_device_is_refused(option, message, policy_folder):
    with pytest.raises(InputError, match=message):
        Steerer(policy_folder, **option)


def test_another_models_tokenizer_is_refused(tokenizer):
    steerer = Steerer(tiny.policy(vocab_size=200, bos_token_id=1, eos_token_id=2), tokenizer=tokenizer)
    with pytest.raises(ModelError, match="use the model's own"):
        steerer.generate("Hi")
