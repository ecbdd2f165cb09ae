"""From a method's answer to a result."""

from dataclasses import dataclass

import pytest

from rewardsteer import BestOfN, Darwin, Method, Replacement, Steerer
from rewardsteer.methods.registry import as_method
from support import scripted, tiny
from support.scripted import END


def in_turn(*texts):
    replies = iter(texts)
    return scripted.steerer(lambda *_: next(replies))


def length(_, text):
    return len(text)


@pytest.mark.parametrize("method", [BestOfN(2), Replacement(2, 99, 1), BestOfN(2, reject=0.5), "adaptive:n=2"])
def test_a_complete_answer_beats_one_that_was_cut_off(method):
    result = in_turn("A long one that is cut", "Short." + END).generate(
        "Hi", method=method, reward=length, max_tokens=12
    )
    assert (result.text, result.finish_reason) == ("Short.", "stop")


def test_candidates_are_the_answer_and_then_the_rest_best_first():
    steerer = in_turn("aa" + END, "bbbb" + END, "c" * 9, "ddd" + END)
    result = steerer.generate("Hi", method=BestOfN(4), reward=length, require=lambda _, t: "b" not in t, max_tokens=6)
    assert [(each.text, each.reward, each.satisfied, each.finish_reason) for each in result.candidates] == [
        ("ddd", 3, True, "stop"),
        ("aa", 2, True, "stop"),
        ("cccccc", 6, True, "length"),
        ("bbbb", 4, False, "stop"),
    ]


def test_an_answer_is_never_its_own_rejected():
    class Worst(Method):
        async def run(self, search):
            drafts = await search.extend([(await search.render()).fork(branch) for branch in range(3)])
            await search.score(drafts)
            return drafts[0]

    pair = in_turn("a" + END, "bb" + END, "ccc" + END).generate("Hi", method=Worst(), reward=length).pair
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == ("ccc", "bb")


def test_a_stop_string_waits_for_min_tokens():
    steerer = scripted.says("\nFirst\nline of text\nmore" + END)
    options = {"stop": "\n", "min_tokens": 10}
    assert steerer.generate("Hi", **options).text == "\nFirst\nline of text"
    assert "".join(update.text for update in steerer.stream("Hi", **options)) == "\nFirst\nline of text"


def test_a_thought_that_uses_up_the_tokens_is_no_success():
    result = scripted.says("<think>on and on and on").generate("Hi", max_tokens=8)
    assert (result.text, result.satisfied, result.finish_reason) == ("", False, "length")
    assert "thought" in result.unmet[0] and result.thoughts


def test_a_prompt_is_rendered_once(steerer, reward, monkeypatch):
    opened, chat = [], steerer.backend.chat
    monkeypatch.setattr(chat, "open", lambda asked, *rest, real=chat.open: opened.append(asked) or real(asked, *rest))
    steerer.generate("Hi there", method=Darwin(period=4), reward=reward, max_tokens=8, seed=0)
    assert len(opened) == len(set(opened))


def test_a_methods_setting_may_be_called_size():
    @dataclass(frozen=True)
    class Chunks(Method):
        size: int = 8

    assert Chunks().search_size() == (1, 1)


@pytest.mark.parametrize(
    ("written", "prompt"),
    [
        ("mutation_prompt=Rewrite THIS, please: {instruction},cycles=2", "Rewrite THIS, please: {instruction}"),
        ('cycles=2, mutation_prompt="Rewrite THIS, n=3: {instruction}"', "Rewrite THIS, n=3: {instruction}"),
        ("mutation-prompt='Say \"Hi\", k=1 {instruction}',cycles=2,", 'Say "Hi", k=1 {instruction}'),
        ('cycles=2,period=NONE,mutation_prompt="One\\nTwo {instruction}"', "One\nTwo {instruction}"),
    ],
)
def test_a_settings_text_keeps_its_case_and_commas(written, prompt):
    method = as_method(f"darwin:{written}")
    assert (method.mutation_prompt, method.cycles) == (prompt, 2)


def test_a_steerer_is_named_after_its_folder(tmp_path):
    model = tiny.policy()
    tiny.save(model, tmp_path)
    assert (Steerer(tmp_path).name, Steerer(model, tokenizer=tiny.tokenizer()).name) == (str(tmp_path), None)
