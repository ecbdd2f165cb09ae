import pytest

from rewardsteer import InputError, Steerer
from rewardsteer.rewards.likelihood import Likelihood
from support import reference, scripted, tiny


def stock(model, prompt, answer):
    logprobs = reference.logits(model, prompt + answer).log_softmax(-1)[len(prompt) - 1 : -1]
    return logprobs[range(len(answer)), answer].mean().item()


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_it_is_the_stock_models_mean_log_probability(template):
    tokenizer = tiny.tokenizer(template)
    prompt = tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n" if template else "Hi")
    answers = [tokenizer.encode("Yo"), tokenizer.encode("Hello, you."), [tiny.END]]
    scores = Likelihood(tiny.policy(), tokenizer=tokenizer).score("Hi", ["Yo", "Hello, you.", ""])
    assert scores == pytest.approx([stock(tiny.policy(), prompt, answer) for answer in answers], abs=1e-4)


def test_by_default_it_asks_the_policy_whose_cache_has_the_prompt(steerer):
    prompt = "Say hello. " * 40
    result = steerer.generate(prompt, reward=Likelihood(), method="best-of-n", max_tokens=8, seed=0)
    assert result.stats.reward_reused > 2 * result.stats.reward_computed > 0
    assert result.reward == pytest.approx(Likelihood(steerer).score(prompt, [result.text])[0], abs=1e-3)


def test_a_text_longer_than_the_model_is_read_in_windows(tokenizer):
    short = Likelihood(Steerer(tiny.policy(max_position_embeddings=128), tokenizer=tokenizer))
    result = scripted.says("word " * 99 + scripted.END).generate("Hi", method="sample", reward=short)
    assert result.reward < 0 and "windows" in result.notes[0]


def test_outside_a_search_it_needs_a_model():
    with pytest.raises(InputError, match="pass model="):
        Likelihood().score("Hi", ["Yo"])
