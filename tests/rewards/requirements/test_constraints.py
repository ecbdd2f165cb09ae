import re

import pytest

from rewardsteer import BannedWords, Function, InputError, Keywords, MaxWords, Regex, RewardError
from rewardsteer.core.prose import count_words, ends_sentence, sentence_ends
from rewardsteer.request.request import Request
from rewardsteer.rewards.base import Response
from support import scripted


def test_keywords_score_the_share_present():
    assert Keywords(["a", "dog", "Dog", "run", "far"]).score("Hi", ["Dogs ran", ""]) == [0.5, 0]
    assert Keywords(["run"], inflections=False).score("Hi", ["ran"]) == [0]


def test_unfinished_text_is_judged_by_what_it_can_still_become():
    ban, pattern = BannedWords(["ass"]), Regex(r"^\d{3}-\d{2}$")
    assert (
        1 > ban.measure(Response("an ass", False)) > ban.measure(Response("an ass")) > ban.measure(Response("ass ass"))
    )
    assert [ban.rules_out(text) for text in ("an ass", "an assistant", "an ass ")] == [False, False, True]
    assert [pattern.measure(Response(text, False)) for text in ("123-45", "123-", "12x")] == [1, 0.5, 0]
    assert MaxWords(2).score("Hi", ["a b", "a b c", "a b c d"]) == [1, pytest.approx(1 / 3), 0.25]


def test_words_and_sentences():
    assert [count_words(text) for text in ("well-known café, ok", "我很好。", "", "a-b-c-d-e-f ----")] == [3, 3, 0, 4]
    text = 'Mr. J. Doe paid 3.50, e.g. today. "Why?" Steps:\n1. Go! 好。行'
    assert [text[:end][-4:] for end in sentence_ends(text)] == ["day.", 'hy?"', " Go!", "! 好。"]
    assert [ends_sentence(each) for each in ("Done.\n", "Done", "Steps:\n1.", "Ask Dr.", "(Yes!)", "Cu...")] == [
        1,
        0,
        0,
        0,
        1,
        0,
    ]


def test_a_pattern_cannot_stall_a_search():
    with pytest.raises(RewardError, match="over a second"):
        Regex(r"^(a|aa)+$").score("Hi", ["a" * 99 + "!"])


def test_a_function_can_take_batches_and_must_keep_its_bounds():
    calls = []
    lengths = Function(lambda _, texts: calls.append(texts) or [len(text) for text in texts], batch=True, bounds=(0, 2))
    assert (lengths.score("Hi", ["a", "bb", "a"]), calls) == ([1, 2, 1], [["a", "bb"]])
    assert (-3 * lengths + Keywords(["a"])).bounds == (-6, 1)
    with pytest.raises(RewardError, match="outside its bounds"):
        lengths.score("Hi", ["ccc"])


SCORE = Function(lambda *_: 0.5, bounds=(0, 1), name="score")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: [Keywords(["Threw"]), BannedWords(["throw"])], "both required and banned"),
        (lambda: [Keywords(["ice cream"]), BannedWords(["ice"])], "both required and banned"),
        (lambda: [Keywords(["one two", "three"]), MaxWords(2)], "too long for max_words: 2"),
        (lambda: [SCORE < 0.2, SCORE >= 0.2], "score < 0.2 contradicts score >= 0.2"),
        (lambda: SCORE > 1, "can never hold"),
        (lambda: 0.1 < SCORE < 0.9, "cannot be chained"),
        (lambda: SCORE, "compare it with a number"),
        (lambda: "pizza", "must be like Keywords"),
        (lambda: Keywords("pizza"), "takes a list"),
        (lambda: Keywords(["a", " "]), "none may be empty"),
        (lambda: MaxWords(0), "word limit must be"),
        (lambda: Regex("(a"), "not a regular expression"),
        (lambda: Regex("(a{9999}){9999}"), "lower the count"),
    ],
)
def test_contradictions_and_mistakes_are_refused_at_once(build, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Request.parse("Hi", {"require": build()})


def test_overlapping_keywords_are_no_contradiction_but_a_start_that_breaks_a_ban_is():
    assert Request.parse(
        "Hi", {"require": [Keywords(["ice cream", "cream"]), MaxWords(2), SCORE <= 0.2, SCORE >= 0.2]}
    ).requirements
    with pytest.raises(InputError, match="already breaks banned_words"):
        Request.parse(
            [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No, "}],
            {"require": BannedWords(["no"])},
        )


def test_the_default_method_follows_the_reward(reward):
    cases = {
        "best-of-n": [{"reward": reward}, {"reward": Keywords(["a"])}, {"reward": len}],
        "adaptive": [{"reward": reward, "require": MaxWords(3)}, {"require": reward > 0}],
        "sample": [{}, {"require": []}],
    }
    for name, requests in cases.items():
        assert {Request.parse("Hi", options).method.name for options in requests} == {name}
    assert [Request.parse("Hi", {"method": m, "reward": reward}).sampling.temperature for m in ("args", "darwin")] == [
        0,
        0.7,
    ]


def test_a_function_that_gives_a_score_is_not_a_requirement():
    with pytest.raises(RewardError, match="not True or False"):
        scripted.says("a" + scripted.END).generate("Hi", method="sample", require=lambda *_: 0.1)
