"""The async API, scoring, nested calls and forks."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from rewardsteer import Function, InputError, Keywords, MaxWords, Reward, SteerError
from rewardsteer.core import event_loop
from support.engine_state import settle

ENDLESS = {"min_tokens": 900, "max_tokens": 900}


def test_async_calls_give_what_the_plain_ones_do(steerer, reward):
    options = {"reward": reward, "max_tokens": 9, "seed": 0}

    async def calls():
        streamed = "".join([update.text async for update in steerer.astream("Hi", **options)])
        return (
            (await steerer.agenerate("Hi", **options)).text,
            streamed,
            (await steerer.abatch(["Hi"], **options))[0].text,
        )

    assert set(asyncio.run(calls())) == {steerer.generate("Hi", **options).text}


@pytest.mark.parametrize("call", ["agenerate", "abatch", "astream"])
def test_the_callers_loop_runs_on_and_cancelling_frees_the_search(call, steerer):
    async def work():
        if call == "astream":
            return [update async for update in steerer.astream("Hi", **ENDLESS)]
        return await (steerer.agenerate("Hi", **ENDLESS) if call == "agenerate" else steerer.abatch(["Hi"], **ENDLESS))

    async def cancelled_once_it_runs():
        task = asyncio.create_task(work())
        while not steerer.backend.worker.held and not task.done():  # noqa: ASYNC110 - the engine has no event for this
            await asyncio.sleep(0)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled_once_it_runs())
    settle(steerer.backend)


def test_an_async_requirement_is_awaited_on_the_callers_loop(steerer):
    async def route():
        loops = set()

        async def never(prompt, response):
            loops.add(asyncio.get_running_loop())
            return False

        result = await steerer.agenerate("Hi", require=never, max_tokens=2)
        return result.satisfied, loops == {asyncio.get_running_loop()}

    assert asyncio.run(route()) == (False, True)


def test_score_gives_a_record_for_each_response(steerer):
    length = Function(lambda _, text: len(text), name="length")
    first, second = steerer.score("Hi", ["An ox.", "No"], reward=2 * length, require=[Keywords(["ox"]), MaxWords(5)])
    assert (first.reward, first.rewards, first.satisfied, first.unmet) == (12, {"length": 6}, True, [])
    assert (second.satisfied, second.unmet) == (False, ["keywords: ox"])
    with pytest.raises(InputError, match="nothing to score with"):
        steerer.score("Hi", ["a"])


@pytest.mark.parametrize("how", ["on the loop", "in a thread", "awaited"])
def test_a_reward_may_call_another(how, steerer, reward):
    class Outer(Reward):
        async def evaluate(self, responses, context):
            texts = [each.text for each in responses]
            if how == "awaited":
                return await reward.ascore("Hi", texts)
            return (
                reward.score("Hi", texts)
                if how == "on the loop"
                else await asyncio.to_thread(reward.score, "Hi", texts)
            )

    with ThreadPoolExecutor(40) as threads:  # more than a loop's own threads
        scores = list(threads.map(lambda _: Outer().score("Hi", ["Yes."]), range(40)))
    assert scores == [pytest.approx(reward.score("Hi", ["Yes."]), abs=1e-3)] * 40


def test_a_reward_that_calls_itself_is_told_so():
    endless = Function(lambda prompt, response: endless.score(prompt, [response])[0])
    with pytest.raises(SteerError, match="calls itself"):
        endless.score("Hi", ["a"])


def _length_in_child(text):
    return Function(lambda _, response: len(response)).score("Hi", [text])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_a_loop_of_its_own():
    event_loop.run(asyncio.sleep(0))
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(_length_in_child("abc")))
    child.start()
    assert results.get(timeout=60) == [3]
    child.join()
