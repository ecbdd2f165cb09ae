import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForTokenClassification

from rewardsteer import InputError, ModelError, RewardModel
from support import reference, scripted, tiny

WEIGHT = torch.linspace(-1, 1, 48)[None]
BIAS = torch.tensor([3.0])
ENDS_WITH_PAD = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")


def save(folder, tensors, file="model.safetensors", **config):
    """The tiny policy, with more tensors and settings."""
    tiny.save(tiny.policy(pad_token_id=tiny.END), folder, ENDS_WITH_PAD)
    if file == "model.safetensors":
        tensors = load_file(folder / file) | tensors
    (torch.save if file.endswith(".bin") else save_file)(tensors, folder / file)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


TRL = {"v_head.summary.weight": WEIGHT, "v_head.summary.bias": BIAS}
LAYOUTS = {
    "trl": (TRL, {}),
    "beside": (TRL, {"file": "value_head.safetensors"}),
    "beside, pickled": (TRL, {"file": "value_head.bin"}),
    "openrlhf": ({"value_head.weight": WEIGHT}, {"architectures": ["RewardModel"]}),
    "openrlhf, named": ({"mine.weight": WEIGHT}, {"architectures": ["CriticModel"], "value_head_prefix": "mine"}),
}


def value(text):
    tokens = torch.tensor([tiny.tokenizer().encode(text)])
    with torch.no_grad():
        return (tiny.policy(pad_token_id=tiny.END).model(tokens).last_hidden_state[0, -1] @ WEIGHT[0]).item()


@pytest.mark.parametrize(("tensors", "settings"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_value_head_scores_the_last_token_on_the_cached_path(tmp_path, tensors, settings):
    reward = RewardModel(save(tmp_path, tensors, **settings), dtype="float32")
    expected = value("<|im_start|>user\nHi<|im_end|><|im_start|>assistant\nYo<|im_end|>") + 3 * (tensors is TRL)
    assert reward.score("Hi", ["Yo"]) == pytest.approx([expected], abs=1e-3)
    assert reward.classifier.name == "pool"


def test_a_classifiers_bias_counts(tmp_path, reward):
    tiny.save(tiny.classifier(), tmp_path)
    save_file(load_file(tmp_path / "model.safetensors") | {"score.bias": BIAS}, tmp_path / "model.safetensors")
    scores = RewardModel(str(tmp_path), dtype="float32").score("Hi", ["Yo"])
    assert scores == pytest.approx([reward.score("Hi", ["Yo"])[0] + 3], abs=1e-3)


@pytest.mark.parametrize(
    "tensors", [TRL | {"v_head.hidden.weight": torch.eye(48)}, {"value_head.weight": torch.eye(48)}]
)
def test_a_head_that_is_more_than_one_layer_is_refused(tmp_path, tensors):
    with pytest.raises(ModelError, match="not one linear layer"):
        RewardModel(save(tmp_path, tensors))


@pytest.fixture(scope="module")
def stepwise(tmp_path_factory):
    torch.manual_seed(0)
    model = AutoModelForTokenClassification.from_config(tiny.policy(max_position_embeddings=128).config).eval()
    model.score.bias.data = torch.tensor([0.5, -0.25])
    return model, tiny.save(model, tmp_path_factory.mktemp("steps"))


@pytest.mark.parametrize(("steps", "combine"), [(None, min), ("product", math.prod), ("last", lambda own: own[-1])])
def test_a_process_reward_model_combines_the_stock_models_step_scores(stepwise, tokenizer, steps, combine):
    model, folder = stepwise
    tokens = tokenizer.encode("<|im_start|>Add.One\nTwo it is\nThree\n")
    right = reference.logits(model, tokens).softmax(-1)[:, 1].tolist()
    expected = combine([each for each, token in zip(right, tokens, strict=True) if token == tokens[-1]])
    reward = RewardModel(folder, steps=steps, dtype="float32")
    assert reward.score("Add.", ["One\n\nTwo it is\nThree", "\n"]) == pytest.approx([expected, 0], abs=1e-4)
    assert (reward.bounds, reward.classifier.name) == ((0, 1), "pool")


def test_steps_past_the_context_are_scored_and_the_result_says_so(stepwise):
    result = scripted.says("A step.\n" * 20 + scripted.END).generate("Hi", reward=RewardModel(stepwise[1]))
    assert 0 < result.reward < 1 and "before a step" in result.notes[0]


def test_step_options_fit_only_process_reward_models(stepwise, reward_folder):
    with pytest.raises(InputError, match="scores whole answers"):
        RewardModel(reward_folder, steps="last")
    with pytest.raises(InputError, match="takes no label"):
        RewardModel(stepwise[1], "LABEL_0")
    with pytest.raises(InputError, match="steps must be one of"):
        RewardModel(stepwise[1], steps="mean")
