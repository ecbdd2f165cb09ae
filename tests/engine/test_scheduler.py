"""The scheduler and the tree, stepped by hand over a runner that checks what it is given."""

import math
import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardsteer import InputError
from rewardsteer.core.decoding import Decoding
from rewardsteer.core.lease import CacheLease
from rewardsteer.engine.continuation import GivenSequence
from rewardsteer.engine.prefix_tree import ROOT
from rewardsteer.engine.scheduler import Scheduler
from rewardsteer.engine.sequence import Sequence
from rewardsteer.engine.state_cache import StateCache
from rewardsteer.engine.step import IN_LONG_TEXT

VOCABULARY = 3


def next_token(tokens):
    return hash(tuple(tokens)) % VOCABULARY


def continuation(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[-count:]


def logprobs(sequence):
    first = len(sequence.tokens) - len(sequence.given) + 1
    rows = torch.eye(VOCABULARY).log_softmax(-1).tolist()
    return [rows[next_token(sequence.tokens[: first + at])][token] for at, token in enumerate(sequence.given)]


class ModelRunner:
    """A slot's "key" is the whole prefix that it was computed from, so a wrong or stale slot cannot pass."""

    max_tokens, max_rows, slot_bytes = 16, 6, 1

    def __init__(self, states, long_after):
        self.pool, self.cells, self.capacity, self.fail, self.computed = self, {}, 0, False, 0
        self.states = states and StateCache({}, torch.device("cpu"))
        self.long_after = long_after
        self.limit_states = lambda _: states and self.states.set_capacity(states)
        self.room_for_slots = self.room_beside_steps = math.inf

    def try_growing(self, capacity):
        if capacity <= self.room_for_slots:
            self.resize(capacity)
        return self.capacity == capacity

    def resize(self, capacity):
        self.capacity = capacity
        self.cells = {slot: prefix for slot, prefix in self.cells.items() if slot <= capacity}

    def run(self, step):
        with self.states.stepping(step) if self.states else nullcontext():
            prefixes = self.attend(step)
            for places, segments in self.states.batches if self.states else ():
                for own, (_, before, after) in zip(places.tolist(), segments, strict=True):
                    after["prefix"] = before.get("prefix", ()) + tuple(prefixes[place][-1] for place in own)
                    assert after["prefix"] == prefixes[own[-1]]
            assert not self.states or sum(batch.places.numel() for batch in self.states.batches) == len(step.tokens)
        return torch.eye(VOCABULARY)[[next_token(map(int, prefixes[index])) for index in step.outputs]]

    def attend(self, step):
        assert 0 < len(step.tokens) <= self.max_tokens and len(step.outputs) <= self.max_rows
        assert max(step.writes) <= self.capacity
        if self.capacity > self.room_beside_steps:
            raise torch.OutOfMemoryError
        if self.fail:
            self.fail = False
            self.cells.update(dict.fromkeys(step.writes, ("junk",)))
            raise RuntimeError("out of luck")
        self.computed += len(step.tokens)
        prefixes = []
        for first, size, path in step.runs:
            for index in range(first, first + size):
                is_long, position = divmod(step.positions[index], IN_LONG_TEXT)
                key = step.tokens[index] + is_long / 2
                prefixes.append((*(self.cells[path[position - 1]] if position else ()), key))
                self.cells[step.writes[index]] = prefixes[-1]
            assert [self.cells[slot] for slot in path] == [prefixes[-1][: n + 1] for n in range(len(path))]
            assert len({key % 1 for key in prefixes[-1]}) == 1 and (is_long or len(path) <= self.long_after)
        return prefixes


class Harness:
    def __init__(self, limit, states=None, long_after=math.inf):
        self.tasks, self.runner, self.budget = [], ModelRunner(states, long_after), limit
        engine = SimpleNamespace(post=self.tasks.append, add=lambda tenant: tenant.set_limit(limit), rest=lambda: None)
        engine.workers, engine.slots_each = set(), lambda: self.budget
        self.scheduler = Scheduler(engine, self.runner)

    def submit(self, lease, prompts, count):
        sequences = [Sequence(list(prompt), lease, lease.policy, Decoding(count)) for prompt in prompts]
        self.scheduler.submit(sequences)
        return sequences

    def read(self, lease, pairs):
        sequences = [GivenSequence.after(prefix, tuple(given), lease, lease.policy) for prefix, given in pairs]
        self.scheduler.submit(sequences)
        return sequences

    def advance(self, tasks=5000):
        while self.tasks and tasks:
            self.tasks.pop(0)()
            tasks -= 1

    def check_nothing_leaked(self):
        tree = self.scheduler.tree
        assert not self.tasks
        assert tree.held == 0 and not any(tree._holds)
        assert sorted([*tree._free, *tree._idle]) == list(range(1, tree.capacity + 1))
        assert sorted(tree._children.values()) == sorted(tree._idle)
        assert all(parent == ROOT or parent in tree._idle for parent, _ in tree._children)
        assert tree.capacity <= self.scheduler.limit


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.integers(30, 200), st.sampled_from([None, None, 1, 5, 100]))
def test_random_forks_cancellations_failures_and_evictions_leak_no_slot(seed, limit, states):
    rng = random.Random(seed)
    harness = Harness(limit, states, long_after=rng.choice([12, math.inf]))
    tickets, sequences, known = [CacheLease()], [], [[0]]
    for _ in range(40):
        action = rng.choices(["fork", "open", "close", "cancel", "fail", "limit", "step"], [8, 3, 1, 2, 1, 1, 10])[0]
        if action == "fork" and tickets:
            starts = [rng.choice(known)[: rng.randint(1, 17)] for _ in range(rng.randint(1, 8))]
            prompts = [start + rng.choices(range(VOCABULARY), k=rng.randint(0, 3)) for start in starts]
            if rng.random() < 0.6:
                sequences += harness.submit(rng.choice(tickets), prompts, rng.randint(1, 10))
            else:
                cuts = [(prompt, rng.randint(1, len(prompt))) for prompt in prompts]
                pairs = [(prompt[:cut], [*prompt[cut:], rng.randrange(VOCABULARY)]) for prompt, cut in cuts]
                sequences += harness.read(rng.choice(tickets), pairs)
        elif action == "open":
            tickets.append(CacheLease())
        elif action == "close" and tickets:
            closed = tickets.pop(rng.randrange(len(tickets)))
            [sequence.done.cancel() for sequence in sequences if sequence.lease is closed]
            closed.__exit__()
        elif action == "cancel" and sequences:
            rng.choice(sequences).done.cancel()
        elif action == "fail":
            harness.runner.fail = True
        elif action == "limit":
            harness.budget = rng.randint(30, 200)
            harness.scheduler.set_limit(harness.budget)
        harness.advance(rng.randint(0, 6))
        known = [sequence.tokens for sequence in sequences] or known

    harness.advance()
    for sequence in sequences:
        assert sequence.done.done()
        if not sequence.done.cancelled() and (error := sequence.done.exception()):
            assert str(error) == "out of luck"
        elif not sequence.done.cancelled() and isinstance(sequence, GivenSequence):
            assert sequence.values == pytest.approx(logprobs(sequence))
        elif not sequence.done.cancelled():
            count = sequence.decoding.max_new
            assert sequence.generated == continuation(sequence.tokens[:-count], count)
    [lease.__exit__() for lease in tickets]
    harness.advance()
    harness.check_nothing_leaked()


def test_a_prefix_that_arrives_twice_in_one_step_is_computed_once():
    harness = Harness(100)
    harness.submit(CacheLease(), [[1] * 8 + [0], [1] * 8 + [2], [1] * 8 + [2]], 1)
    harness.submit(CacheLease(), [[1] * 8 + [0]], 1)
    harness.advance()
    assert harness.runner.computed == 10


def test_a_full_hit_computes_its_last_token_alone_and_rewrites_nothing():
    harness, lease = Harness(100), CacheLease()
    harness.submit(lease, [[1, 2, 0]], 1)
    harness.advance()
    [sequence] = harness.submit(lease, [[1, 2, 0]], 1)
    harness.advance()
    assert (sequence.computed, lease.policy.computed, lease.policy.reused) == (1, 4, 2)
    assert harness.runner.cells[ROOT] == (1, 2, 0)


def test_given_tokens_are_computed_once_and_remembered():
    harness, lease = Harness(100), CacheLease()
    harness.read(lease, [([1] * 10, [0]), ([1] * 10, [2, 0]), ([1] * 10, [2, 1, 1])])
    harness.advance()
    assert harness.runner.computed == 12
    again, longer = harness.read(lease, [([1] * 10, [2, 0]), ([1] * 10, [2, 1, 1, 0])])
    harness.advance()
    assert (again.computed, longer.computed) == (0, 1)
    assert longer.values == pytest.approx(logprobs(longer))


def test_a_long_given_text_shares_its_steps_with_decoding_rows():
    harness = Harness(500)
    [given] = harness.read(CacheLease(), [([1], [0] * 100)])
    [decoding] = harness.submit(CacheLease(), [[2]], 10)
    harness.advance(12)
    assert decoding.done.done() and len(given.values) == 10 * (ModelRunner.max_rows - 1)


def test_live_beams_stay_cached_between_periods_and_lost_ones_go_first():
    harness, search = Harness(40), CacheLease()
    winner, _ = harness.submit(search, [[0] * 10, [1] * 10], 2)
    harness.advance()
    [winner] = harness.submit(search, [winner.tokens], 2)
    harness.advance()
    harness.submit(CacheLease(), [[2] * 25], 1)
    harness.advance()
    [winner] = harness.submit(search, [winner.tokens], 1)
    harness.advance()
    assert winner.computed == 1
    assert len(harness.scheduler.tree.follow(ROOT, [1] * 10)) < 10


def test_a_full_pool_preempts_the_youngest_search():
    harness, old, young = Harness(150), CacheLease(), CacheLease()
    [late] = harness.submit(young, [[1]], 100)
    [early] = harness.submit(old, [[0]], 100)
    harness.advance()
    assert (early.preempted, late.preempted) == (False, True)
    assert late.generated == continuation([1], 100)


def test_a_sequence_that_cannot_fit_alone_is_refused():
    harness = Harness(20)
    big, small = harness.submit(CacheLease(), [[0] * 18, [0] * 3], 5)
    harness.advance()
    with pytest.raises(InputError, match="23 tokens cannot fit a cache of 20"):
        big.done.result()
    assert len(small.generated) == 5


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr("rewardsteer.engine.scheduler.FIRST_CAPACITY", 64)


def ask(harness, prompts, count=3):
    with CacheLease() as lease:
        sequences = harness.submit(lease, prompts, count)
        harness.advance()
    harness.advance()
    for sequence, prompt in zip(sequences, prompts, strict=True):
        sequence.done.result(0)
        assert sequence.generated == continuation(prompt, count)
    return lease.policy


def test_the_pool_grows_with_history_up_to_its_limit(small_pools):
    harness, documents = Harness(500), [[number, *[0] * 50] for number in range(12)]
    assert [ask(harness, [document]).reused for document in documents[:4] * 2] == [0] * 4 + [50] * 4
    assert harness.runner.capacity == 256
    ask(harness, documents)
    assert harness.runner.capacity == 500


@pytest.mark.parametrize("shortage", ["allocation", "free memory", "activations"])
def test_a_shortage_of_memory_fails_no_request_and_passes(shortage, small_pools):
    harness, documents = Harness(5000), [[number, *[0] * 50] for number in range(6)]
    owner, name = {
        "allocation": (harness.runner, "room_for_slots"),
        "free memory": (harness, "budget"),
        "activations": (harness.runner, "room_beside_steps"),
    }[shortage]
    setattr(owner, name, 150)
    ask(harness, documents)
    assert harness.runner.capacity <= 150
    setattr(owner, name, 5000)
    ask(harness, [[7] * 200])
    harness.check_nothing_leaked()


def test_a_sequence_that_the_memory_left_cannot_hold_is_told_so(small_pools):
    harness = Harness(5000)
    harness.runner.room_for_slots = 64
    with pytest.raises(InputError, match=r"cache of 64: .* free some of the device's memory"):
        ask(harness, [[0] * 100])


def test_a_wide_search_does_not_starve_a_narrow_one():
    harness = Harness(5000)
    wide = harness.submit(CacheLease(), [[row % 3, row // 3] for row in range(20)], 100)
    harness.advance(5)
    [narrow] = harness.submit(CacheLease(), [[2, 2, 2]], 5)
    harness.advance(9)
    assert narrow.done.done() and not any(sequence.done.done() for sequence in wide)


def test_recurrent_states_stay_at_prompts_tips_forks_and_intervals(monkeypatch):
    monkeypatch.setattr("rewardsteer.engine.state_cache.INTERVAL", 20)
    harness, prompt = Harness(500, states=100), [1] * 10
    text = prompt + continuation(prompt, 50)
    ask(harness, [prompt], 50)
    assert len(harness.runner.states._states) == 4
    cuts = {10: 1, 59: 1, 47: 8, 49: 3}  # where a fork is, and the tokens that it takes
    assert {cut: ask(harness, [[*text[:cut], 7]], 1).computed for cut in cuts} == cuts
    assert ask(harness, [[*text[:25], token] for token in (7, 8, 9)], 1).computed == 5 + 3
