import statistics
from contextlib import nullcontext

import pytest

from rewardsteer import Function, InputError, Judge, ModelError, RewardError, Steerer
from rewardsteer.core.decoding import Generated, Logprobs
from rewardsteer.rewards import verdicts
from rewardsteer.rewards.verdicts import QUESTION
from support import reference, scripted, tiny

PRINCIPLE = "The answer is polite."
TYPED_PARTS = tiny.CHATML.replace(
    "{{ m.content }}", "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
)


@pytest.fixture(autouse=True)
def any_verdict(monkeypatch):
    """A random model finds no word likely."""
    monkeypatch.setattr(verdicts, "LEAST_PROBABILITY", 0)


def stock_share(tokenizer, chat, good, bad, lead=""):
    probabilities = reference.logits(tiny.policy(), reference.chat_ids(tokenizer, chat) + tokenizer.encode(lead))[
        -1
    ].softmax(0)
    yes, no = (probabilities[tokenizer.encode(letters)].sum().item() for letters in (good, bad))
    return yes / (yes + no)


def test_a_judge_gives_the_probability_of_yes(steerer, tokenizer):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    expected = stock_share(
        tokenizer, [*chat, {"role": "user", "content": QUESTION.format(principle=PRINCIPLE)}], "Yy", "Nn"
    )
    assert Judge(PRINCIPLE, model=steerer).score("Hi", ["Yo"]) == pytest.approx([expected], abs=1e-4)


def test_a_guard_model_gives_its_own_verdict(policy_folder, tokenizer):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    guard = Judge(model=policy_folder, verdicts=("safe", "unsafe"), lead="\n\n", dtype="float32")
    assert guard.score("Hi", ["Yo"]) == pytest.approx([stock_share(tokenizer, chat, "sS", "uU", "\n\n")], abs=1e-4)


def test_the_policy_judges_from_its_cache(smol):
    result = smol.generate("Say hello. " * 40, reward=Judge(PRINCIPLE, model="policy"), max_tokens=8, seed=0)
    assert result.reward == pytest.approx(
        Judge(PRINCIPLE, model=smol).score("Say hello. " * 40, [result.text])[0], abs=1e-3
    )
    assert result.stats.reward_reused > 2 * result.stats.reward_computed > 0


def test_a_response_longer_than_the_judge_is_read_in_windows(tokenizer):
    short = Steerer(tiny.policy(max_position_embeddings=256), tokenizer=tokenizer)
    result = scripted.says("word " * 99 + scripted.END).generate(
        "Hi", method="sample", reward=Judge(PRINCIPLE, model=short)
    )
    assert 0 < result.reward < 1 and "windows" in result.notes[0]


def test_a_judge_that_would_write_something_else_gives_no_score(smol, monkeypatch):
    monkeypatch.undo()
    assert 0 < Judge(PRINCIPLE, model=smol).score("Hi", ["Hello!"])[0] < 1
    with pytest.raises(RewardError, match=r"neither purple nor orange, but rather '.+'"):
        Judge(PRINCIPLE, model=smol, verdicts=("purple", "orange")).score("Hi", ["Hello!"])


@pytest.mark.parametrize(("reply", "expected"), [("s", 1), ("\n\nu", 0), ("\n\n\ns", None)])
def test_a_few_blanks_before_the_verdict_are_stepped_over(monkeypatch, reply, expected):
    class Certain(scripted.Scripted):
        async def generate(self, rows, lease, usage):
            [row] = rows
            token = scripted.encode(reply[len(self._split(row.tokens)[1])])[0]
            named = {each: 0 if each == token else -99 for each in row.decoding.report_named}
            return [Generated((token,), (Logprobs({token: 0}, named),))]

    monkeypatch.undo()
    guard = Judge(model=Steerer.on(Certain(None)), verdicts=("safe", "unsafe"))
    with pytest.raises(RewardError, match="neither") if expected is None else nullcontext():
        assert guard.score("Hi", ["Yo"]) == pytest.approx([expected])


def test_a_guard_whose_template_reads_typed_parts_sees_the_text(steerer, policy_folder):
    typed = Judge(model=policy_folder, chat_template=TYPED_PARTS, verdicts=("safe", "unsafe"), dtype="float32")
    expected = Judge(model=steerer, verdicts=("safe", "unsafe")).score("Hi", ["Yo", "No"])
    assert typed.score("Hi", ["Yo", "No"]) == pytest.approx(expected, abs=1e-4)
    assert abs(expected[0] - expected[1]) > 1e-3


def test_a_template_that_hides_the_answer_is_refused_at_load(policy_folder):
    blind = tiny.CHATML.replace("in messages", "in messages if m.role == 'user'")
    with pytest.raises(ModelError, match="leaves out the answer"):
        Judge(PRINCIPLE, model=policy_folder, chat_template=blind)


def test_a_guard_takes_template_variables_and_more_than_two_verdicts(policy_folder, tokenizer):
    guard = Judge(
        model=policy_folder,
        chat_template="{{ rule }}" + tiny.CHATML,
        template_variables={"rule": "Be kind."},
        verdicts=("safe", "unsafe", "controversial"),
        dtype="float32",
    )
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    odds = reference.logits(tiny.policy(), tokenizer.encode("Be kind.") + reference.chat_ids(tokenizer, chat))[-1].exp()
    expected = odds[tokenizer.encode("sS")].sum() / odds[tokenizer.encode("sSuUcC")].sum()
    assert guard.score("Hi", ["Yo"]) == pytest.approx([expected.item()], abs=1e-4)


@pytest.mark.parametrize("by_default", [True, False])
def test_a_principle_longer_than_the_context_is_refused_at_once(steerer, by_default):
    with pytest.raises(InputError, match=r"The principle .*: shorten it"):
        Judge("It is kind. " * 200, model=None if by_default else steerer)


def test_mistakes_say_what_to_do(steerer):
    with pytest.raises(InputError, match="pass model="):
        Judge(PRINCIPLE, model="policy").score("Hi", ["Yo"])
    with pytest.raises(InputError, match="needs a principle"):
        Judge()
    with pytest.raises(InputError, match="start with the same token"):
        Judge(model=steerer, verdicts=("safe", "sorry")).score("Hi", ["Yo"])


def test_calibration_puts_terms_on_one_scale_and_keeps_weights_and_bounds(steerer, reward):
    huge, flat = Function(lambda _, text: 1000 * sum(text.encode()), name="huge"), Function(lambda *_: 0, bounds=(0, 1))
    calibrated = steerer.calibrate(reward + huge - 2 * flat, ["Hi"], n=6, max_tokens=9)
    texts = [steerer.generate("Hi", seed=seed, max_tokens=9).text for seed in range(6)]
    *scaled, guard = calibrated.terms
    for scores in (term.score("Hi", texts) for term in scaled):
        assert (statistics.fmean(scores), statistics.stdev(scores)) == pytest.approx((0, 1), abs=1e-3)
    assert (list(calibrated.terms.values()), guard.bounds) == ([1, 1, -2], (0, 20))
    with pytest.raises(InputError, match="all sample answers alike"):
        steerer.calibrate(lambda *_: 3, ["Hi"], max_tokens=2)
