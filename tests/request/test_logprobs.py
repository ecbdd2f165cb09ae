"""The log-probabilities of a result, and what guards keep out of them and of its thoughts."""

import pytest
import torch

from rewardsteer import BannedWords, Function, Keywords, MaxWords, Steerer
from rewardsteer.backends.base import Continuation
from support import scripted, tiny
from support.scripted import END


def says(text):
    steerer = scripted.says(text)

    async def logprobs(continuations: list[Continuation], *_):
        return [[-1.0] * len(each.tokens) for each in continuations]

    steerer.backend.logprobs = logprobs
    return steerer


def test_logprobs_are_the_stock_models_for_the_users_own_prompt():
    model, tokenizer = tiny.policy(), tiny.tokenizer()
    result = Steerer(model, tokenizer=tokenizer).generate("Hi", top_logprobs=3, max_tokens=70, min_tokens=70, seed=1)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        expected = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert [entry.id for entry in result.logprobs] == result.token_ids
    for entry, row in zip(result.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.id].item(), abs=1e-4)
        assert [each.logprob for each in entry.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert "".join(entry.text for entry in result.logprobs if entry.in_text) == result.text


def test_logprobs_come_only_when_asked_for():
    assert says("Hi" + END).generate("Hi").logprobs is None


def test_entries_outside_the_text_are_marked():
    entries = says("<think>ab</think>né!x" + END).generate("Hi", logprobs=True, stop="!").logprobs
    assert [entry.text for entry in entries if entry.in_text] == ["n", "", "é"]
    assert "".join(entry.text for entry in entries if not entry.in_text) == "<think>ab</think>!"


def test_a_guard_leaves_no_alternatives(steerer):
    guarded = steerer.generate("Hi", top_logprobs=2, require=BannedWords(["Paris"]), max_tokens=4, seed=0)
    assert guarded.logprobs and not any(entry.top for entry in guarded.logprobs) and "guard" in guarded.notes[0]
    limited = steerer.generate("Hi", method="sample", top_logprobs=2, require=lambda *_: True, max_tokens=4, seed=0)
    assert {len(entry.top) for entry in limited.logprobs} == {2}


def test_a_withheld_answer_has_no_entries():
    result = says("No." + END).generate("Hi", logprobs=True, require=lambda *_: False)
    assert (result.finish_reason, result.logprobs) == ("unmet", [])


@pytest.mark.parametrize("guard", [BannedWords(["Paris"]), Function(lambda _, text: text.count("Paris")) < 1])
def test_a_thought_that_fails_a_guard_is_left_out(guard):
    result = says("<think>It is Paris.</think>A city." + END).generate("Hi", logprobs=True, require=guard)
    assert (result.text, result.thoughts, result.satisfied) == ("A city.", "", True) and "thought" in result.notes[0]
    assert scripted.TOKENIZER.decode(result.token_ids) == "".join(e.text for e in result.logprobs) == "A city." + END
    cut_off = says("<think>It is Paris, and so").generate("Hi", require=guard, max_tokens=18)
    assert (cut_off.thoughts, cut_off.token_ids) == ("", [])


def test_a_thought_need_not_meet_what_is_asked_of_the_answer():
    require = [Keywords(["city"]), MaxWords(2), BannedWords(["Rome"]), lambda _, text: text.startswith("A")]
    assert says("<think>It is Paris.</think>A city." + END).generate("Hi", require=require).thoughts == "It is Paris."
