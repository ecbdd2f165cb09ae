"""Token filters, on the pool and on the stock backend."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rewardsteer import Steerer
from rewardsteer.backends.base import Row
from rewardsteer.core import event_loop
from rewardsteer.core.decoding import Decoding
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.core.penalties import Penalties
from rewardsteer.core.token_filter import FilterState, mask_of
from rewardsteer.engine import sampler
from rewardsteer.engine.sequence import Sequence
from support import tiny

PROMPT = (5, 17, 80, 17, 33)


class Script(FilterState):
    """At each position of the answer, a forced token or a set of allowed ones."""

    def __init__(self, *steps):
        self.steps = list(steps)

    def start(self, prompt, answer):
        return Script(*self.steps[len(answer) :])

    def forced(self):
        return self.steps[0] if isinstance(self.steps[0], int) else None

    def allowed(self):
        return mask_of(self.steps[0])

    def append(self, token):
        del self.steps[0]


@pytest.fixture(scope="module", params=["llama", "bloom"])
def pair(request, tmp_path_factory):
    model = tiny.policy(request.param)
    return model, Steerer(tiny.save(model, tmp_path_factory.mktemp("model")), dtype="float32").backend


def generate(backend, *rows):
    with CacheLease() as lease:
        return event_loop.run(backend.generate(rows, lease, lease.policy))


def test_repetition_penalty_is_that_of_transformers(pair):
    model, backend = pair
    options = {"do_sample": False, "eos_token_id": None, "output_scores": True, "return_dict_in_generate": True}
    stock = model.generate(torch.tensor([PROMPT]), max_new_tokens=24, repetition_penalty=1.7, **options)
    plain, ours = generate(
        backend, Row(PROMPT, Decoding(24)), Row(PROMPT, Decoding(24, filters=(Penalties(1.7),), report_top=3))
    )
    assert plain.tokens != ours.tokens == tuple(stock.sequences[0, len(PROMPT) :].tolist())
    for scores, report in zip(stock.scores, ours.logprobs, strict=True):
        values, ids = scores[0].log_softmax(-1).topk(3)
        assert report.top == pytest.approx(dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4)


def test_frequency_and_presence_count_the_answer_alone_also_after_a_cut(pair):
    model, backend = pair
    expected = []
    for _ in range(30):
        logits = model(torch.tensor([[*PROMPT, *expected]])).logits[0, -1].detach()
        for token, count in Counter(expected).items():
            logits[token] -= 0.3 * count - 0.9
        expected.append(int(logits.argmax()))
    assert len(set(expected)) < 30
    filters = (Penalties(frequency=0.3, presence=-0.9),)
    rows = [Row((*PROMPT, *expected[:cut]), Decoding(30 - cut, position=cut, filters=filters)) for cut in (0, 11)]
    assert [list(each.tokens) for each in generate(backend, *rows)] == [expected, expected[11:]]


def test_masks_and_forced_tokens(pair):
    model, backend = pair
    script = Script({7, 9}, 40, 41, 42, {100, 259}, 43, tiny.END)
    [answer] = generate(backend, Row(PROMPT, Decoding(20, frozenset({tiny.END}), filters=(script,), report_top=5)))
    logprobs = model(torch.tensor([PROMPT + answer.tokens])).logits[0, len(PROMPT) - 1 :].log_softmax(-1)
    first, second = ({token: logprobs[at, token].item() for token in script.steps[at]} for at in (0, 4))
    assert answer.tokens == (max(first, key=first.get), 40, 41, 42, max(second, key=second.get), 43, tiny.END)
    expected = [first, {40: 0}, {41: 0}, {42: 0}, second, {43: 0}, {tiny.END: 0}]
    assert [each.top for each in answer.logprobs] == [pytest.approx(each, abs=1e-4) for each in expected]


@pytest.mark.parametrize(
    ("allowed", "forbidden", "expected"),
    [([{1, 2, 3}, {1, 2}], {2}, 1), ([{1}, {2}], set(), 1), ([{1}], {1}, 1), ([], {4}, 3)],
)
def test_a_rule_that_would_leave_no_token_is_passed_over(allowed, forbidden, expected):
    how = Decoding(1, forbidden=frozenset(forbidden), filters=(*map(Script, allowed), Penalties(presence=1)))
    assert sampler.choose(torch.arange(5.0)[None], [Sequence([0], CacheLease(), Usage(), how)]) == [expected]


def test_drawing_a_few_rows_at_a_time_changes_nothing(monkeypatch):
    logits = torch.randn(9, 300, generator=torch.Generator().manual_seed(0))
    sequences = [Sequence([0], CacheLease(), Usage(), Decoding(1, temperature=1, key=key)) for key in range(9)]
    together = sampler.choose(logits, sequences)
    monkeypatch.setattr(sampler, "MOST_CANDIDATES", 600)
    assert sampler.choose(logits, sequences) == together


@given(st.integers(0, 999), st.integers(1, 50))
def test_the_ranking_for_mps_is_the_same(seed, k):
    random = torch.Generator().manual_seed(seed)
    values = torch.randn(3, 50, generator=random).mul(2).round()
    ids = torch.randperm(50, generator=random)
    assert torch.equal(sampler._top_by_sorting(values, ids, k), sampler._top(values, ids, k))
