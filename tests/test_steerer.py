"""generate, stream and batch on the real engine."""

import asyncio
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from rewardsteer import BestOfN, Darwin, InputError, Method, Replacement, RewardError, Steerer, SteerError
from support import tiny
from support.engine_state import settle

METHODS = ["sample", BestOfN(4), Replacement(period=6), Darwin(period=6), Darwin(period=None, mutation="list")]
PROMPTS = ["Hi", "Tell me more.", "Tell me less.", "Why?"]
ENDLESS = {"min_tokens": 900, "max_tokens": 900}


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_gives_one_answer_alone_streamed_in_a_batch_and_under_eviction(method, steerer, reward, limit_slots):
    options = {"method": method, "reward": reward, "max_tokens": 30, "seed": 7}
    alone = [steerer.generate(prompt, **options) for prompt in PROMPTS]
    assert "".join(update.text for update in steerer.stream(PROMPTS[0], **options)) == alone[0].text
    together = steerer.batch(PROMPTS, **options)
    limit_slots(1100 if isinstance(method, Darwin) else 160)
    squeezed = steerer.batch(PROMPTS, **options)
    assert [r.token_ids for r in alone] == [r.token_ids for r in together] == [r.token_ids for r in squeezed]
    assert [r.reward for r in squeezed] == pytest.approx([r.reward for r in alone], abs=1e-3)
    settle(steerer.backend, reward.classifier)


def test_seeds_differ_are_reported_and_give_each_beam_its_own_stream(steerer):
    first, second = (steerer.generate("Hi", max_tokens=20) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert steerer.generate("Hi", max_tokens=20, seed=first.seed).token_ids == first.token_ids
    beams = steerer.generate("Hi", reward=lambda *_: 0, max_tokens=20, seed=0).trace[0]["beams"]
    assert len({beam["added"] for beam in beams}) == 5


@pytest.mark.parametrize("method", [Replacement(period=10), Darwin(period=10)])
def test_computed_tokens_grow_in_proportion_to_the_answer(method):
    from rewardsteer.bench.subjects import Subjects

    subjects = Subjects("", "tiny", None, "float32")
    short, long = (
        subjects.steerer.generate("w5", method=method, reward=subjects.reward, min_tokens=n, max_tokens=n, seed=n).stats
        for n in (100, 1000)
    )
    assert long.policy_computed < 13 * short.policy_computed
    assert long.reward_computed < 13 * short.reward_computed


def test_a_reward_that_raises_fails_its_own_request_only(steerer, reward):
    def picky(prompt, _):
        return 1 / (prompt != "Why?")

    *good, bad = steerer.batch(PROMPTS, method=Replacement(period=4), reward=reward + picky, max_tokens=12)
    assert all(result.error is None and result.token_ids for result in good)
    assert (bad.finish_reason, bad.text) == ("error", "") and "picky failed with ZeroDivisionError" in bad.error
    with pytest.raises(RewardError, match="picky"):
        steerer.generate("Why?", reward=picky, max_tokens=4)
    settle(steerer.backend, reward.classifier)


def test_batch_items_carry_their_own_options(steerer):
    results = steerer.batch(["Hi", {"prompt": "Hi", "max_tokens": 2}], max_tokens=5, min_tokens=2, seed=0)
    assert results[1].token_ids == results[0].token_ids[:2]
    with pytest.raises(InputError, match="Prompt 2: The prompt is empty"):
        steerer.batch(["Hi", " "])


def test_an_abandoned_stream_frees_its_work(steerer):
    stream = steerer.stream("Hi", **ENDLESS)
    assert next(stream).text
    del stream
    settle(steerer.backend)


def test_ctrl_c_frees_its_work(steerer, reward):
    def interrupt(*_):
        if once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return 0

    once = threading.Lock()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with pytest.raises(KeyboardInterrupt):
        steerer.generate("Hi", method=Replacement(period=5), reward=reward + interrupt, **ENDLESS)
    settle(steerer.backend, reward.classifier)


def test_it_works_inside_a_running_event_loop(steerer):
    async def notebook_cell():
        return "".join(update.text for update in steerer.stream("Hi", max_tokens=9, seed=0))

    assert asyncio.run(notebook_cell()) == steerer.generate("Hi", max_tokens=9, seed=0).text


def test_threads_share_a_steerer_and_a_reward_may_call_it(steerer, reward, limit_slots):
    def nested(prompt, response):
        time.sleep(0.001)
        return reward.score(prompt, [response])[0] + len(steerer.generate("Judge", max_tokens=3, seed=0).text)

    def answer(prompt):
        return steerer.generate(prompt, method=Replacement(period=5), reward=nested, max_tokens=10, seed=0).token_ids

    expected = [answer(prompt) for prompt in PROMPTS]
    limit_slots(90)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(answer, PROMPTS)) == expected


def test_a_stop_string_ends_the_work_early_on_both_backends(steerer, tokenizer):
    for each in (steerer, Steerer(tiny.policy("bloom"), tokenizer=tokenizer)):
        text = each.generate("Hi", seed=0, max_tokens=40).text
        stop = next(letter for letter in text[5:] if letter.isascii())
        result = each.generate("Hi", seed=0, stop=stop, max_tokens=900)
        assert (result.text, result.finish_reason) == (text[: text.index(stop)], "stop")
        assert result.stats.policy_computed < 800


def test_a_users_method_runs_and_its_result_is_plain_data(steerer, reward):
    @dataclass(frozen=True)
    class Worst(Method):
        n: int = 3

        async def run(self, search):
            start = await search.render()
            drafts = await search.extend([start.fork(branch) for branch in range(self.n)])
            scores = await search.score(drafts)
            search.record("scored", scores=scores)
            return drafts[scores.index(min(scores))]

    result = json.loads(json.dumps(steerer.generate("Hi", method=Worst(), reward=reward, max_tokens=6).to_dict()))
    assert result["method"] == {"name": "Worst", "n": 3}
    assert result["reward"] == min(result["trace"][0]["scores"]) == result["rewards"]["tiny"]


def test_a_method_cannot_take_back_what_it_committed(steerer):
    class Fickle(Method):
        needs_reward = False

        async def run(self, search):
            search.commit("Not what follows")
            return (await search.extend([await search.render()]))[0]

    with pytest.raises(SteerError, match="committed"):
        steerer.generate("Hi", method=Fickle(), max_tokens=3)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" \n", {}, "prompt is empty"),
        ([], {}, "must end with a user turn"),
        (None, {}, "must be text or a list"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"role": "robot", "content": "Hi"}], {}, "role 'robot'"),
        ([{"role": "user"}], {}, "Message 1 must look like"),
        ("a" * 2000, {}, "2,019 tokens and the model reads 1,024: shorten it"),
        ("Hi", {"method": "darwin"}, "darwin needs a reward"),
        ("Hi", {"method": "dawin"}, "Unknown method 'dawin': choose one of"),
        ("Hi", {"method": "replacement:n=3"}, "keep=3 leaves none of the 3 beams"),
        ("Hi", {"method": {"name": "darwin", "cycle": 2}}, "Its settings are: n, cycles"),
        ("Hi", {"method": "darwin:cycles"}, "KEY=VALUE"),
        ("Hi", {"method": "darwin:cycles=1.5"}, "cycles must be a whole number"),
        ("Hi", {"method": Darwin}, "must be like Darwin"),
        ("Hi", {"reward": "org/model"}, "load it with RewardModel"),
        ("Hi", {"max_tokens": 0}, "max_tokens must be"),
        ("Hi", {"min_tokens": 9, "max_tokens": 8}, "min_tokens must be"),
        ("Hi", {"temperature": float("nan")}, "temperature must be"),
        ("Hi", {"stop": [""]}, "none may be empty"),
        ("Hi", {"seed": -1}, "seed must be"),
        ("Hi", {"max_new_tokens": 5}, "Unknown option 'max_new_tokens'"),
    ],
)
def test_bad_input_gets_one_line_that_says_what_to_do(prompt, options, message, steerer):
    with pytest.raises(InputError, match=message) as error:
        steerer.generate(prompt, **options)
    assert "\n" not in str(error.value)
