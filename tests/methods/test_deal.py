"""DeAL and ARGS give the tokens of the plain algorithm."""

import functools
import math
import random
import zlib
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rewardsteer import ARGS, DeAL, Function, Keywords, RewardError, RewardModel, Search, Steerer
from rewardsteer.methods.deal.pacing import Pacer, Plan
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.calibration import Calibrated
from support import reference, tiny
from support.scripted import TOKENIZER, Babbler, events


def quarters(salt):
    """A reward from 0 to 1 that often ties, and often sits on its bounds."""
    return lambda _, text: zlib.crc32(f"{salt}{text}".encode()) % 5 / 4


def plain(model, reward, max_tokens, min_tokens=0, stop="$", **settings):
    def text(answer):
        return TOKENIZER.decode(answer, skip_special_tokens=True)

    def before_stop(answer):
        early = text(answer[:min_tokens])
        return early + text(answer)[len(early) :].partition(stop)[0]

    def ended(answer):
        return len(answer) >= max_tokens or answer[-1:] == [tiny.END] or before_stop(answer) != text(answer)

    def odds(answer):
        return list(model.odds(answer, len(answer) >= min_tokens).items())

    def rollout(answer, count):
        return answer if not count or ended(answer) else rollout([*answer, odds(answer)[0][0]], count - 1)

    def rewards(rollouts):
        return [reward(before_stop(each)) for each in rollouts]

    return reference.deal(odds, lambda rows, count: [rollout(row, count) for row in rows], rewards, ended, **settings)


@settings(max_examples=300)
@given(
    seed=st.integers(0, 9999),
    method=st.fixed_dictionaries(
        {"k": st.integers(1, 5), "lookahead": st.sampled_from([0, 1, 3, 8]), "weight": st.sampled_from([0, 0.5, 1, 4])}
    ),
    limits=st.fixed_dictionaries(
        {"max_tokens": st.integers(4, 24), "min_tokens": st.sampled_from([0, 4]), "stop": st.sampled_from(["$", "ab"])}
    ),
    weights=st.tuples(st.sampled_from([1, -1, 0.3]), st.sampled_from([0, -2, 0.7])),
    bounds=st.sampled_from([(0, 1), (-1, 3), (0, math.inf), (-math.inf, math.inf)]),
    ending=st.sampled_from([0, 0.1, 0.5]),
    temperature=st.sampled_from([0, 0, 0.8]),
    paced=st.booleans(),
)
def test_every_window_and_bound_gives_the_plain_tokens(
    seed, method, limits, weights, bounds, ending, temperature, paced
):
    rng, model, first, second = random.Random(seed), Babbler(seed, ending), quarters(1), quarters(2)
    reward = weights[0] * Function(first, bounds=bounds) + weights[1] * Calibrated(
        Function(second, bounds=(0, 1)), 0.3, 0.7
    )

    def noise(*key):
        return random.Random(hash(key)).gauss(0, 1)

    def any_plan(pacer, ahead):
        return Plan(rng.randint(1, 12), rng.random() < 0.6 and pacer._plans[-1].prune)

    with (
        mock.patch.object(Pacer, "plan", Pacer.plan if paced else any_plan),
        mock.patch.object(Search, "noise", staticmethod(noise)),
    ):
        *updates, last = Steerer.on(model).stream(
            "Go", method=DeAL(**method), reward=reward, temperature=temperature, **limits
        )

    def total(text):
        return weights[0] * first(None, text) + weights[1] * ((second(None, text) - 0.3) / 0.7)

    assert last.result.token_ids == plain(
        model, total, noise=lambda *key: temperature * noise(*key), **limits, **method
    )
    assert "".join(update.text for update in updates) == last.result.text


def test_sampling_follows_the_softmax_of_the_scores():
    model, reward = Babbler(1, 0), quarters(0)
    options = {
        "method": ARGS(k=4, weight=2),
        "reward": Function(reward, bounds=(0, 1)),
        "temperature": 0.7,
        "max_tokens": 1,
    }
    results = Steerer.on(model).batch([{"prompt": "Go", "seed": seed} for seed in range(2000)], **options)
    scores = {
        token: value + 2 * reward(None, TOKENIZER.decode([token])) for token, value in list(model.odds([]).items())[:4]
    }
    counts, expected = (
        Counter(result.token_ids[0] for result in results),
        torch.tensor([*scores.values()]).div(0.7).softmax(0),
    )
    assert [counts[token] / 2000 for token in scores] == pytest.approx(expected.tolist(), abs=0.035)


@pytest.mark.parametrize("seed", range(10))
def test_a_rewards_error_counts_only_where_the_plain_algorithm_would_meet_it(seed):
    model, seen, method = Babbler(seed, 0), [], {"k": 3, "lookahead": 3, "weight": 2}
    expected = plain(model, lambda text: seen.append(text) or quarters(0)(None, text), 20, **method)

    def generate(works_on):
        known = {text: quarters(0)(None, text) for text in works_on}
        return Steerer.on(model).generate(
            "Go", method=DeAL(**method), reward=lambda _, text: known[text], max_tokens=20
        )

    assert generate(seen).token_ids == expected
    with pytest.raises(RewardError, match="KeyError"):
        generate(set(seen) - {seen[len(seen) // 2]})


def test_reuse_rounds_and_bounds_save_work():
    def work(bounds):
        model = Babbler(0, 0)
        Steerer.on(model).generate(
            "Go", method=DeAL(5, 16, 1), reward=Function(lambda *_: 1, bounds=bounds), max_tokens=200
        )
        return model.computed, model.calls

    (unbounded, calls), (bounded, _) = work((0, math.inf)), work((0, 1))
    assert unbounded < 200 * (1 + 4 * 16) and calls < 60
    assert bounded < 0.05 * unbounded


def test_windows_widen_when_turns_are_rare_and_rows_are_cheap():
    def window(turn_every, row_cost):
        pacer = Pacer(5, 32, row_cost, bounded=False)
        for _ in range(30):
            pacer.observe(turn_every, None, turn_every, True)
        return pacer.plan(32).window

    assert window(1, 0.05) == 1 < window(10, 0.05) < window(10, 0.003)


def test_text_streams_as_it_is_committed_and_turns_are_traced():
    *updates, last = Steerer.on(Babbler(0, 0)).stream("Go", method=DeAL(3, 4, 4), reward=quarters(0), max_tokens=30)
    assert sum(bool(update.text) for update in updates) > 3
    for turn in events(last.result, "turn"):
        assert last.result.text[turn["offset"]] == turn["taken"]["token"] != turn["greedy"]["token"]
        assert turn["taken"]["reward"] > turn["greedy"]["reward"]
    assert events(last.result, "turn")


@pytest.mark.parametrize("name", ["llama", "dynamic-rope"])
@pytest.mark.parametrize("method", [DeAL(3, 4, 2.0), ARGS(4)])
def test_both_backends_give_the_plain_tokens(name, method, reward, tokenizer):
    model, scorer = tiny.policy(name), tiny.classifier()
    result = Steerer(model, tokenizer=tokenizer).generate("Hi", method=method, reward=reward, max_tokens=12)
    rule = {"k": method.k, "lookahead": method.lookahead, "weight": method.weight or 10}

    def score(text, _):
        return reference.chat_score(scorer, tokenizer, "Hi", text)

    assert result.token_ids == reference.stock_deal(
        model, tokenizer, reference.chat_ids(tokenizer, "Hi"), score, 12, **rule
    )
    assert events(result, "turn")


def stock_probability(name, label, activation):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    return functools.cache(lambda text: activation(reference.logits(model, tokenizer.encode(text)))[label].item())


@pytest.mark.parametrize("kind", ["keywords", "classifier", "negative", "causal", "args"])
def test_smollm2_gives_the_plain_tokens(kind, smol, smol_model, smol_tokenizer, positive, tokenizer):
    prompt, start = f"Describe your {'' if kind == 'negative' else 'rainy '}day at the lake in one sentence.", "It was"
    system = {"role": "system", "content": "Be brief."}
    method = ARGS(5, 6) if kind == "args" else DeAL(3, 5, 8)
    if kind == "keywords":
        reward = Keywords(["swim", "sun"])
        score = reward.measure
    elif kind == "causal":  # It has a tokenizer of its own.
        scorer = tiny.classifier()
        reward = RewardModel(scorer, tokenizer=tokenizer)

        def score(response):
            return reference.chat_score(scorer, tokenizer, [system, {"role": "user", "content": prompt}], response.text)
    else:
        sign, probability = (
            1 if kind == "classifier" else -1,
            stock_probability(positive.name.partition(":")[0], 1, lambda x: x.softmax(0)),
        )
        reward, method = sign * positive, DeAL(3, 5, 40_000) if kind == "classifier" else method

        def score(response):
            return sign * probability(response.text)

    chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": start}]
    result = smol.generate(chat, system=system["content"], method=method, reward=reward, max_tokens=9)
    ids = reference.chat_ids(smol_tokenizer, [system, chat[0]]) + smol_tokenizer.encode(start)
    rule = {"k": method.k, "lookahead": method.lookahead, "weight": method.weight or 10}
    expected = reference.stock_deal(
        smol_model, smol_tokenizer, ids, lambda text, done: score(Response(start + text, done)), 9, **rule
    )
    assert result.token_ids == expected
    assert events(result, "turn")


def test_the_benchmarks_baseline_is_the_same_algorithm():
    from rewardsteer.bench.cases import Cases
    from rewardsteer.bench.subjects import Subjects

    subjects = Subjects("", "tiny", None, "float32")
    case = Cases(subjects, "w7 w8").build("deal-turns-60", 10)
    result = subjects.steerer.generate("w7 w8", method=case.method, reward=case.reward, min_tokens=10, max_tokens=10)
    assert result.token_ids == case.plain(10) and events(result, "turn")


def test_thoughts_are_not_steered(tokenizer):
    steerer = Steerer(tiny.policy(), tokenizer=tokenizer, chat_template=tiny.CHATML + "<think>")
    greedy = steerer.generate("Hi", temperature=0, max_tokens=12, thinking_budget=12)
    steered = steerer.generate(
        "Hi", method=DeAL(50, 1, 100), reward=lambda _, text: len(text), max_tokens=12, thinking_budget=12
    )
    assert steered.token_ids == greedy.token_ids and steered.thoughts and not steered.text


def test_the_default_weight_suits_the_rewards_scale(steerer, reward):
    bounded = Function(lambda _, text: sum(map(ord, text)) % 7 / 7, bounds=(0, 1))
    for each, weight in ((reward, 1.5), (bounded, 10), (reward + bounded, 1.5)):
        usual, stated = (
            steerer.generate("Go", method=DeAL(3, 2, w), reward=each, max_tokens=10) for w in (None, weight)
        )
        assert usual.token_ids == stated.token_ids
