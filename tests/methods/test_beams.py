"""The rules of best-of-n, replacement and DARWIN, on a scripted backend."""

import itertools

import pytest

from rewardsteer import BestOfN, Darwin, InputError, Replacement
from support import scripted
from support.scripted import END, events


def digit_sum(prompt, response):
    return sum(int(letter) for letter in response if letter.isdigit())


def by_beam(*texts):
    """Each beam, known by its stream of randomness, writes its own text from wherever it stands."""
    keys = {}
    return scripted.steerer(lambda _, answer, row: texts[keys.setdefault(row.key, len(keys))][len(answer) :])


def mutating(rewrites, answers):
    """Gives the `rewrites` in turn. Each instruction writes its own answer from wherever it stands."""
    rewrites = iter(rewrites)

    def script(instruction, answer, _):
        return f" {next(rewrites)}\n" if instruction.startswith("Rewrite") else answers[instruction][len(answer) :]

    return scripted.steerer(script)


def answer_batches(steerer):
    return [batch for batch in steerer.backend.batches if not batch[0][0].startswith("Rewrite")]


def test_best_of_n_scores_once_at_the_end_and_keeps_the_first_best():
    steerer = by_beam("11" + END, "a9" + END, "b9" + END)
    result = steerer.generate("Go", method=BestOfN(3), reward=digit_sum)
    assert (result.text, result.reward, result.finish_reason) == ("a9", 9, "stop")
    assert [event["event"] for event in result.trace] == ["scores"]
    assert len(steerer.backend.batches) == 1


def test_beams_outside_the_top_take_the_text_of_a_random_one_inside():
    sources = set()
    for seed in range(8):
        steerer = by_beam("11aa", "99bb", "22cc", "88dd")
        result = steerer.generate("Go", method=Replacement(4, 2, 2), reward=digit_sum, max_tokens=4, seed=seed)
        replaced = {event["beam"]: event["source"] for event in events(result, "replacement")}
        assert set(replaced) == {0, 2}
        expected = [{1: "99", 3: "88"}[replaced.get(beam, beam)] for beam in range(4)]
        assert [answer for _, answer, _ in steerer.backend.batches[1]] == expected
        assert len({row.key for *_, row in steerer.backend.batches[1]}) == 4
        sources |= set(replaced.values())
    assert sources == {1, 3}


def test_a_separator_as_the_period_ranks_at_the_ends_of_steps():
    steerer = by_beam("\n\n1\n\nxxxx" + END, "aa9\n\nb\n\n1" + END)
    result = steerer.generate("Go", method='replacement:n=2,keep=1,period="\\n\\n"', reward=digit_sum)
    assert [beam["added"] for beam in events(result, "scores")[0]["beams"]] == ["\n\n1\n\n", "aa9\n\n"]
    assert [answer for _, answer, _ in steerer.backend.batches[1]] == ["aa9\n\n"] * 2
    with pytest.raises(InputError, match="or a separator"):
        Replacement(period="forty")


def test_a_finished_beam_is_never_replaced():
    result = by_beam("1" + END, "55aaaa", "00bbbb").generate(
        "Go",
        method=Replacement(3, 2, 1),
        reward=lambda _, text: digit_sum(_, text) - 3 * text.count("a") - 3 * text.count("b"),
        max_tokens=6,
    )
    assert 0 not in {event["beam"] for event in events(result, "replacement")}
    assert result.text == "1"


def test_a_copy_of_a_finished_beam_is_finished():
    steerer = by_beam("9" + END, "11111", "22222")
    result = steerer.generate("Go", method=Replacement(3, 2, 1), reward=digit_sum)
    assert (result.text, len(steerer.backend.batches), len(events(result, "replacement"))) == ("9", 1, 2)


def test_at_temperature_zero_one_beam_is_greedy_and_the_rest_sample():
    steerer = by_beam(*["1" + END] * 3)
    steerer.generate("Go", method=BestOfN(3), reward=digit_sum, temperature=0)
    assert [row.temperature for *_, row in steerer.backend.batches[0]] == [0, 0.7, 0.7]


def test_equal_texts_are_scored_once():
    seen = []
    by_beam("1" + END, "1" + END, "2222" + END).generate(
        "Go", method=Replacement(3, 2, 2), reward=lambda _, text: seen.append(text) or digit_sum(_, text)
    )
    assert sorted(seen) == ["1", "22", "2222"]


def test_a_beam_in_mid_thought_is_neither_scored_nor_replaced():
    seen = []
    texts = ["<think>aaaaaaa</think>9" + END, "<think></think>11111111111", "<think></think>00000000000"]
    keys = {}

    def script(_, __, row):
        return scripted.TOKENIZER.decode(scripted.encode(texts[keys.setdefault(row.key, len(keys))])[row.position :])

    result = scripted.steerer(script).generate(
        "Go", method=Replacement(3, 5, 1), reward=lambda _, text: seen.append(text) or 9 * ("9" in text), max_tokens=12
    )
    assert events(result, "scores")[0]["beams"][0]["reward"] is None
    assert not any("a" in text or "think" in text for text in seen)
    assert events(result, "replacement")[0]["beam"] == 2


def test_a_replaced_darwin_beam_keeps_its_own_instruction():
    steerer = mutating("AB", {"Go": "0000", "A": "11aa", "B": "99bb"})
    steerer.generate("Go", method=Darwin(2, period=2, keep=1), reward=digit_sum, max_tokens=4)
    assert [row[:2] for row in answer_batches(steerer)[1]] == [("A", "99"), ("B", "99"), ("Go", "00")]


def test_the_unguided_answer_rides_along_and_can_win():
    steerer = mutating("AB", {"Go": "9999", "A": "1111", "B": "2222"})
    result = steerer.generate("Go", method=Darwin(2, period=2, keep=1), reward=digit_sum, max_tokens=4)
    assert [len(batch) for batch in answer_batches(steerer)] == [3, 3]
    assert result.text == "9999"
    [archive] = events(result, "archive")
    assert (archive["entered"], archive["left"], archive["archive"]) == ([], [], [{"instruction": "Go", "reward": 36}])


def test_an_unguided_answer_that_outlasts_the_beams_is_finished():
    steerer = mutating("AB", {"Go": "11111111" + END, "A": "1" + END, "B": "2" + END})
    assert steerer.generate("Go", method=Darwin(2, period=2, keep=1), reward=digit_sum).text == "11111111"


def test_rewards_see_the_original_conversation_and_only_the_last_user_turn_mutates():
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yo"},
        {"role": "user", "content": "Go"},
    ]
    prompts, steerer = [], mutating("AB", dict.fromkeys(["Go", "A", "B"], "1" + END))
    opened, original = [], steerer.backend.chat.open
    steerer.backend.chat.open = lambda conversation, *_: opened.append(conversation) or original(conversation)
    steerer.generate(chat, method=Darwin(2, period=None), reward=lambda prompt, _: prompts.append(prompt) or 0)
    assert prompts == [chat]
    assert {tuple(m.content for m in c.messages) for c in opened if len(c.messages) == 3} == {
        ("Hi", "Yo", last) for last in ("Go", "A", "B")
    }


def test_the_two_beams_most_often_on_top_offer_their_instructions():
    # C ends best, but was on top only in the last of three periods.
    steerer = mutating("ABC", {"Go": "100", "A": "320", "B": "410", "C": "009"})
    result = steerer.generate("Go", method=Darwin(3, period=1, keep=2), reward=digit_sum, max_tokens=3, seed=0)
    [archive] = events(result, "archive")
    assert (sorted(archive["entered"]), archive["left"]) == (["A", "B"], ["Go"])
    assert result.text.endswith("9")


def test_only_an_offer_that_beats_the_parent_enters_and_the_next_cycle_starts_from_the_archive():
    answers = {"Go": "5", "A": "7", "B": "5", "C": "6", "D": "1"}
    steerer = mutating("ABCD", answers)
    result = steerer.generate("Go", method=Darwin(2, cycles=2, period=None), reward=digit_sum, max_tokens=1)
    assert [event["parent"] for event in events(result, "cycle")] == ["Go", "A"]
    assert [event["archive"] for event in events(result, "archive")] == [[{"instruction": "A", "reward": 7}]] * 2
    assert result.text == "7"  # from the first cycle
    assert not events(result, "replacement")
    assert [len(batch) for batch in answer_batches(steerer)] == [3, 2]
    assert len({row.key for batch in steerer.backend.batches for *_, row in batch}) == 9


def test_several_beams_for_each_mutation():
    steerer = mutating("AB", dict.fromkeys(["Go", "A", "B"], "1" + END))
    steerer.generate("Go", method=Darwin(2, beams_per_mutation=2), reward=digit_sum)
    [batch] = answer_batches(steerer)
    assert [instruction for instruction, *_ in batch] == ["A", "A", "B", "B", "Go"]
    assert len({row.key for *_, row in batch}) == 5


@pytest.mark.parametrize("method", [Replacement(3, 2, 1), Replacement(3, 2, 2), BestOfN(3)])
def test_a_stream_yields_what_all_beams_agree_on(method):
    updates = list(by_beam("9911aa", "1199bb", "0000cc").stream("Go", method=method, reward=digit_sum, max_tokens=6))
    pieces = [update.text for update in updates if update.text]
    assert "".join(pieces) == updates[-1].result.text
    assert [update.event for update in updates if update.event] == updates[-1].result.trace
    if getattr(method, "keep", 0) == 1:
        assert list(itertools.accumulate(pieces)) == ["99", "9999", "9999aa"]


def test_early_rejection_halves_the_beams_as_their_length_doubles():
    steerer = by_beam(
        "1aaaaaaaa" + END, "2" + END, "9b1bbbbbb" + END, "3c9cccccc" + END, "0d9999999" + END, "1e9999999" + END
    )
    result = steerer.generate("Go", method=BestOfN(6, reject=0.5, after=2), reward=digit_sum)
    assert [[(answer, how.max_new) for _, answer, how in batch] for batch in steerer.backend.batches[:2]] == [
        [("", 2)] * 6,
        [("9b", 4), ("3c", 4)],
    ]
    assert [event["beams"] for event in events(result, "rejection")] == [[0, 5, 4], [2]]
    assert (result.text, result.finish_reason) == ("3c9cccccc", "stop")


@pytest.mark.parametrize("seed", range(4))
def test_early_rejection_returns_one_of_plain_best_of_ns_answers(steerer, reward, seed):
    options = {"reward": reward, "max_tokens": 20, "seed": seed}
    plain, late, early = (
        steerer.generate("Go", method=BestOfN(8, *how), **options) for how in ((), (0.5, 20), (0.5, 3))
    )
    assert late.text == plain.text and early.text in [beam["added"] for beam in plain.trace[0]["beams"]]
