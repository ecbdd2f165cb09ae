import asyncio
import functools
import pickle
from dataclasses import dataclass, field

import pytest

from rewardsteer import Function, InputError, Reward, RewardError
from support import scripted


async def length(prompt, response, factor=1):
    await asyncio.sleep(0)
    return factor * len(response)


async def lengths(prompt, responses):
    return [len(response) for response in responses]


async def forgets_to_await(prompt, response):
    return length(prompt, response)


class Length:
    async def __call__(self, prompt, response):
        return len(response)


ASYNC = [
    length,
    Length(),
    functools.partial(length, factor=1),
    lambda prompt, response: length(prompt, response),
    forgets_to_await,
]


@pytest.mark.parametrize("function", ASYNC)
def test_an_async_reward_is_awaited(function):
    assert Function(function).score("Hi", ["a", "abc"]) == [1, 3]


@pytest.mark.parametrize("function", [lengths, lambda prompt, texts: (length(prompt, text) for text in texts)])
def test_an_async_batch_function_is_awaited(function):
    assert Function(function, batch=True).score("Hi", ["a", "abc"]) == [1, 3]


@pytest.mark.parametrize("verdict", [True, False])
def test_an_async_requirement_decides(verdict):
    async def check(prompt, response):
        return verdict

    result = scripted.says("Yes." + scripted.END).generate("Hi", method="sample", require=check)
    assert result.satisfied is verdict


def test_async_calls_run_together_on_the_callers_loop():
    async def main():
        loop = asyncio.get_running_loop()
        barrier = asyncio.Barrier(3)

        async def meet(prompt, response):
            await barrier.wait()
            return asyncio.get_running_loop() is loop

        return await asyncio.wait_for(Function(meet).ascore("Hi", ["a", "b", "c"]), 30)

    assert asyncio.run(main()) == [1, 1, 1]


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3)])
def test_an_async_reward_that_raises_is_named(error):
    async def fragile(*_):
        raise error

    with pytest.raises(RewardError, match="fragile failed with"):
        Function(fragile).score("Hi", ["a"])


def correct(prompt, response, answer, bonus=0):
    return (response == answer) + bonus


def passes_on(*args, **kwargs):
    return correct(*args, answer="a", **kwargs)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (correct, [10, 11]),
        (functools.partial(correct, bonus=1), [1, 2]),
        (lambda prompt, response, *, answer, absent=5: absent, [5, 5]),
        (lambda prompt, response, **columns: sorted(columns) == ["answer", "bonus", "other"], [1, 1]),
        (passes_on, [1, 0]),
    ],
)
def test_a_function_gets_the_columns_that_it_names(function, expected):
    columns = {"prompt": "Hi", "answer": "b", "bonus": 10, "other": None}
    assert Function(function).score("Hi", ["a", "b"], columns) == expected


def test_a_missing_column_is_named():
    reward = 2 * Function(correct) + length
    assert reward.needed_columns == ("answer",)
    with pytest.raises(InputError, match="correct takes the column 'answer', and this prompt has only label"):
        reward.score("Hi", ["a"], {"label": 1})


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"unsafe_hash": True}, {"slots": True}])
def test_a_dataclass_is_a_reward(options):
    @dataclass(**options)
    class Has(Reward):
        words: list = field(default_factory=list)

        async def evaluate(self, responses, context):
            return [sum(word in each.text for word in self.words) for each in responses]

    assert (Has(["a"]) + Has(["a"]) - Has(["b"]) / 2).score("Hi", ["a", "ab"]) == [2, 1.5]


def test_rewards_without_a_model_pickle():
    reward = Function(correct, bounds=(0, 1)) - Function(lengths, batch=True) / 2
    assert pickle.loads(pickle.dumps(reward)).score("Hi", ["ab"], {"answer": "ab"}) == [0]
