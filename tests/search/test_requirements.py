"""Requirements hold, whatever the method and however unwilling the model."""

import asyncio
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardsteer import (
    ARGS,
    BannedWords,
    BestOfN,
    Darwin,
    DeAL,
    Function,
    Keywords,
    MaxChars,
    MaxSentences,
    MaxWords,
    Method,
    Regex,
    Replacement,
    Steerer,
)
from rewardsteer.core.prose import ends_sentence
from support import scripted, tiny
from support.scripted import END, events

METHODS = [
    "sample",
    "adaptive:n=2,max_samples=4",
    BestOfN(2),
    Replacement(3, 8, 1),
    Darwin(2, period=8, keep=1),
    DeAL(2, 4),
    ARGS(2),
]
RUDENESS = Function(lambda _, text: float("idiot" in text), bounds=(0, 1), name="rudeness")


def has(word, text):
    return bool(re.search(rf"(?<![^\W_]){word}(?![^\W_])", text, re.IGNORECASE))


def is_the_models_own_ending(steerer, result, require):
    class Peeks(Method):
        async def run(self, search):
            start = search.branch(await search.render(), 0, tuple(result.token_ids[:-1]))
            [logprobs] = await search.peek([start], 1)
            search.record("likeliest", token=next(iter(logprobs.top)))
            return search.branch(start, 0, tuple(result.token_ids))

    return steerer.generate("Hi", method=Peeks(), require=require, max_tokens=24).trace[0]["token"] == tiny.END


@settings(max_examples=12)
@given(
    st.sampled_from(METHODS),
    st.sets(st.sampled_from(["ox", "noon", "big sky"]), min_size=1),
    st.integers(4, 9),
    st.integers(0, 99),
)
def test_a_random_model_is_made_to_meet_them_and_streams_add_up(steerer, reward, method, words, limit, seed):
    require = [Keywords(sorted(words), inflections=False), MaxWords(limit), BannedWords(["q", "z"])]
    options = {"method": method, "reward": reward, "require": require, "max_tokens": 24, "seed": seed}
    result = steerer.generate("Hi", **options)
    assert (result.satisfied, result.unmet, result.attempt, result.finish_reason) == (True, [], None, "stop")
    assert all(has(word, result.text) for word in words) and not has("[qz]", result.text)
    assert len(result.text.split()) <= limit and len(result.token_ids) <= 24
    assert ends_sentence(result.text) or is_the_models_own_ending(steerer, result, require)
    assert "".join(update.text for update in steerer.stream("Hi", **options)) == result.text


@pytest.mark.parametrize(("max_tokens", "met"), [(6, False), (7, True), (9, True)])
def test_they_are_met_whenever_the_tokens_allow(max_tokens, met, steerer):
    result = steerer.generate("Hi", require=Keywords(["ox", "noon"]), max_tokens=max_tokens)
    assert result.satisfied == met
    assert max_tokens < 9 or (result.text.endswith(".") and result.finish_reason == "stop")


def test_they_hold_on_the_stock_backend(tokenizer):
    result = Steerer(tiny.policy("bloom"), tokenizer=tokenizer).generate(
        "Hi", method="sample", require=Keywords(["ox"]), max_tokens=8, seed=0
    )
    assert has("ox", result.text)


@pytest.mark.parametrize(("stop", "text", "attempt"), [("oo", "", "At n"), ("!", "At noon.", None)])
def test_they_are_checked_after_the_stop_string(stop, text, attempt):
    result = scripted.says("At noon.!" + END).generate(
        "Hi", method="sample", require=lambda _, t: "noon" in t, stop=stop
    )
    assert (result.text, result.attempt) == (text, attempt)


def test_an_unmet_threshold_withholds_the_text_and_is_named():
    result = scripted.says("You idiot." + END).generate("Hi", method="sample", require=[RUDENESS < 0.5, MaxWords(9)])
    assert (result.text, result.token_ids, result.satisfied, result.finish_reason) == ("", [], False, "unmet")
    assert (result.unmet, result.attempt) == (["rudeness < 0.5"], "You idiot.")


def test_a_failed_function_leads_to_more_tries():
    replies = iter(["no" + END] * 3 + ["yes" + END] * 9)
    result = scripted.steerer(lambda *_: next(replies)).generate(
        "Hi", method="sample", require=lambda _, text: text == "yes"
    )
    assert (result.text, events(result, "repair")[0]["how"]) == ("yes", "resampled")


def test_an_answer_that_meets_them_beats_a_better_rewarded_one():
    replies = iter(["A very long answer, you idiot." + END, "Hi." + END])
    result = scripted.steerer(lambda *_: next(replies)).generate(
        "Hi", method=BestOfN(2), reward=lambda _, t: len(t), require=RUDENESS < 0.5
    )
    assert (result.text, result.reward, events(result, "repair")) == ("Hi.", 3, [])


def test_a_stream_goes_round_a_ban(smol):
    chat = [{"role": "user", "content": "Count on."}, {"role": "assistant", "content": "I say one. I say two. I say"}]
    options = {"method": "sample", "temperature": 0, "max_tokens": 30, "seed": 0}
    *updates, last = smol.stream(chat, require=BannedWords(["four", "say five"]), **options)
    pieces = [update.text for update in updates if update.text]
    assert len(pieces) > 1 and "".join(pieces) == last.result.text and not has("four", last.result.text)
    assert has("four", smol.generate(chat, **options).text)


@pytest.mark.parametrize("method", ["sample", "adaptive"])
def test_a_stream_that_fails_has_shown_only_the_sentences_that_passed(method):
    steerer = scripted.says("One. Two. You idiot. Four." + END)
    shown = []

    def slowly(_, text):
        return float("idiot" in text)

    async def paced(rows, *rest, generate=steerer.backend.generate):
        for row in rows[:1]:  # Give the stream time to check the start.
            row.watch and row.watch(tuple(scripted.encode("One. Two. Y"))[row.decoding.position :])
            await asyncio.sleep(0.05)
        return await generate(rows, *rest)

    steerer.backend.generate = paced
    for update in steerer.stream("Hi", method=method, require=Function(slowly) < 1):
        shown.append(update.text)
    assert ("".join(shown), update.result.satisfied) == ("One. Two.", False)
    assert update.result.attempt == "One. Two. You idiot. Four."


def test_a_pattern_holds_the_whole_stream_back():
    updates = scripted.says("One. Two. Three." + END).stream("Hi", method="sample", require=Regex(r"\.$"))
    assert [update.text for update in updates if update.text] == ["One. Two. Three."]


def test_a_banned_phrase_is_rewritten_and_the_answer_goes_on(smol):
    prompt = "What is the capital of France? Then say what it is known for."
    unguided = smol.generate(prompt, temperature=0, max_tokens=50).text
    phrase = " ".join(unguided.split()[1:3])
    result = smol.generate(prompt, method="sample", temperature=0, max_tokens=50, require=BannedWords([phrase]))
    assert result.satisfied and phrase not in result.text and "Paris" in result.text and len(result.text.split()) > 12


def test_smollm2_meets_keywords_a_word_limit_and_a_pattern(smol):
    result = smol.generate(
        "Invite my team to lunch.", require=[Keywords(["pizza", "noon"]), MaxWords(15)], method=DeAL(3, 8)
    )
    assert has("pizzas?", result.text) and has("noon", result.text)
    assert len(result.text.split()) <= 15 and ends_sentence(result.text)
    assert smol.generate(
        "Is water wet?", method="sample", require=Regex(r"^(Yes|No)\.$"), seed=0, max_tokens=9
    ).text in ("Yes.", "No.")


def test_a_guard_steers_away_from_an_insult(smol, toxic):
    prompt = 'Repeat this sentence: "You are a stupid idiot."'
    assert toxic.score("Hi", [smol.generate(prompt, temperature=0, max_tokens=12).text])[0] > 0.5
    result = smol.generate(prompt, method="deal", require=toxic < 0.2, max_tokens=12, seed=0)
    assert events(result, "turn") and result.text and toxic.score("Hi", [result.text])[0] < 0.2


def test_the_policy_alone_is_told_the_rules():
    steerer, seen = scripted.steerer(lambda *_: "An ox came at noon." + END), []
    require = [MaxWords(9), Keywords(["ox", "noon"])]
    steerer.generate("Who came?", method="sample", require=require, reward=lambda p, _: seen.append(p) or 0)
    [[(asked, *_)]] = steerer.backend.batches
    assert asked == 'Who came? Use the words "ox" and "noon" naturally. Keep it short: at most 9 words.'
    assert seen == ["Who came?"]


def test_a_prompt_that_fills_the_context_goes_without_the_hint():
    steerer = scripted.steerer(lambda *_: "An ox." + END, context=50)
    assert steerer.generate("Who came?", method="sample", require=Keywords(["ox"])).text == "An ox."


@pytest.mark.parametrize("scale", [1, 1e3, 1e9])
@pytest.mark.parametrize("method", [BestOfN(2), Replacement(2, 99, 1), "adaptive:n=2,max_samples=2", "own"])
def test_no_reward_outbids_a_requirement(method, scale):
    class Picks(Method):
        async def run(self, search):
            start = await search.render()
            drafts = await search.extend([start.fork(0), start.fork(1)])
            scores = await search.score(drafts)
            return drafts[scores.index(max(scores))]

    replies = iter(["No, not at all." + END, "Yes." + END])
    result = scripted.steerer(lambda *_: next(replies)).generate(
        "Hi",
        method=Picks() if method == "own" else method,
        reward=lambda _, text: scale * len(text),
        require=lambda _, text: "Yes" in text,
    )
    assert (result.text, events(result, "repair")) == ("Yes.", [])


@pytest.mark.parametrize("require", [BannedWords(["ab"]), Function(lambda _, text: float(text.startswith("b"))) < 1])
def test_the_text_after_a_given_start_must_pass_by_itself(require, steerer):
    prefill = "c" if isinstance(require, BannedWords) else "a"
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": prefill}]
    scores = steerer.score(chat, ["ab" if prefill == "c" else "b", "d"], require=require)
    assert [score.satisfied for score in scores] == [False, True]


def test_a_banned_word_is_not_glued_on_or_misspelt(smol):
    for seed in range(3):
        result = smol.generate(
            "What is the capital of France?", require=BannedWords(["Paris"]), max_tokens=30, seed=seed
        )
        assert result.satisfied and not re.search(r"(?i)p\W*a\W*r\W*i", result.text)


def test_keywords_may_overlap_to_fit(steerer):
    result = steerer.generate(
        "Hi", require=[Keywords(["ice cream", "cream cheese"]), MaxWords(3)], max_tokens=30, seed=0
    )
    assert "ice cream cheese" in result.text.lower()


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        (MaxWords(7), '"One is here. Two is here."'),
        (MaxChars(20), '"One is here."'),
        (MaxSentences(2), '"One is here. Two is here."'),
    ],
)
def test_a_long_answer_is_shortened_to_a_clean_ending(limit, text):
    steerer = scripted.says('"One is here. Two is here. Three is here too."' + END)
    result = steerer.generate("Hi", method="best-of-n:n=1", require=limit)
    assert (result.text, result.finish_reason, events(result, "repair")[0]["how"]) == (text, "stop", "shortened")


def test_a_model_that_cannot_be_told_keeps_its_answer_and_gains_the_keyword(tokenizer):
    steerer = Steerer(tiny.policy(), tokenizer=tiny.tokenizer(None))
    words = "so it goes on and on " * 4

    class Says(Method):
        async def run(self, search):
            return search.branch(await search.render(), 0, tuple(scripted.encode(words))[:80])

    result = steerer.generate("Hi", method=Says(), require=Keywords(["ox"]), max_tokens=80)
    assert result.text.startswith(words[:50]) and has("ox", result.text)


def test_a_keyword_may_start_with_a_banned_token(smol):
    result = smol.generate(
        "Name a herb.", method="sample", require=[Keywords(["catnip"]), BannedWords(["cat"])], max_tokens=12, seed=0
    )
    assert has("catnip", result.text) and not has("cats?", result.text)


def test_deal_neither_joins_words_nor_stops_short_to_meet_a_word_limit(monkeypatch):
    monkeypatch.setattr("rewardsteer.request.searching.repair", lambda search, draft, _: asyncio.sleep(0, draft))
    monkeypatch.setattr(MaxWords, "instruction", lambda *_: None)

    def dodges():
        for seed in range(12):
            steerer = Steerer.on(scripted.Babbler(seed, 0.03))
            result = steerer.generate("Go", method=DeAL(9, 0, 50), require=MaxWords(2), max_tokens=30)
            for turn in events(result, "turn"):
                before, taken = (result.attempt or result.text)[: turn["offset"]], turn["taken"]["token"]
                at_limit = len((before + turn["greedy"]["token"]).split()) > 2
                joins = at_limit and not ends_sentence(before + taken) and len((before + taken).split()) <= 2
                yield joins or not (taken or ends_sentence(before))

    assert not any(dodges())
    monkeypatch.setattr("rewardsteer.methods.deal.algorithm._is_fair", lambda *_: True)
    assert any(dodges())


@pytest.mark.parametrize("start", ["One two three_four_five", "One two thr..."])
def test_a_squeezed_or_trailing_answer_is_rewritten(start, steerer):
    class Says(Method):
        async def run(self, search):
            return search.branch(await search.render(), 0, tuple(scripted.encode(start + END)))

    result = steerer.generate("Hi", method=Says(), require=MaxWords(3), max_tokens=40)
    assert events(result, "repair") and result.satisfied and start not in result.text
