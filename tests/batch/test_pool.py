"""The pool's rules, on workers that only pretend to be processes."""

import asyncio
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardsteer import SteerError
from rewardsteer.batch.pool import KILLED, WorkerDiedError, WorkerPool
from rewardsteer.batch.work import Pending


class Mortal:
    def __init__(self, deadly, draw):
        self.deadly, self.draw, self.is_dead = deadly, draw, False

    async def start(self):
        if 0 in self.deadly:
            raise WorkerDiedError("out of memory")
        return 32

    async def work(self, row, record):
        for _ in range(self.draw.randrange(5)):
            await asyncio.sleep(0)
        self.is_dead |= row in self.deadly
        if self.is_dead:
            raise WorkerDiedError("killed")
        return {"error": None}


def run(count, size, deadly, seed=0):
    draw = random.Random(seed)
    pool = WorkerPool(lambda: Mortal(deadly, draw), size, count)
    return list(pool.work((Pending(row, None) for row in range(1, count + 1)), count))


@settings(max_examples=40)
@given(st.integers(1, 100), st.integers(1, 3), st.sets(st.integers(1, 100), max_size=3), st.integers(0, 99))
def test_each_row_ends_once_and_only_those_that_kill_fail(count, size, deadly, seed):
    found = sorted((done.row, done.fields["error"]) for done in run(count, size, deadly, seed))
    assert found == [(row, KILLED if row in deadly else None) for row in range(1, count + 1)]


@pytest.mark.parametrize("deadly", [{0}, range(1, 1001)], ids=["at loading", "at every row"])
def test_workers_that_always_die_stop_the_job(deadly):
    with pytest.raises(SteerError, match="Workers keep dying"):
        run(1000, 2, deadly)
