"""Self-consistency, on a scripted backend."""

import pytest

from rewardsteer import Function, InputError, RewardError, Vote
from rewardsteer.methods.vote import last_number
from support import scripted
from support.scripted import END, events


def by_row(*texts):
    rows = {}
    return scripted.steerer(lambda _, answer, row: (texts[rows.setdefault(row.key, len(rows))] + END)[len(answer) :])


@pytest.mark.parametrize(
    ("text", "number"),
    [("2 + 3 = 5.", "5"), ("$1,200.00", "1200"), ("It is -4.50", "-4.5"), ("7-3", "3"), ("1,2", "2"), ("none", None)],
)
def test_numbers_are_read_as_people_write_them(text, number):
    assert last_number(text) == number


def test_the_commonest_result_wins_without_a_reward():
    result = by_row("So 7.", "It is 12.", "No idea.", "3 x 4 = 12.0").generate("3 x 4?", method=Vote(4))
    assert result.text == "It is 12."
    assert events(result, "vote")[0]["tally"] == [{"answer": "12", "votes": 2}, {"answer": "7", "votes": 1}]
    assert by_row("Red.", "Blue", "blue.").generate("Colour?", method="vote:n=3").text == "Blue"


def test_a_reward_weighs_the_votes_and_picks_among_the_winners():
    sure = Function(lambda _, text: {"!": 0.9, "?": 0.1, ".": 0.5}[text[-1]], bounds=(0, 1))
    assert by_row("1?", "1?", "1?", "2.", "2!").generate("Hi", method=Vote(5), reward=sure).text == "2!"


def test_cut_off_and_failing_answers_have_no_vote():
    steerer = by_row("1 " * 20, "1 " * 21, "x 3", "x 3", "2")
    assert steerer.generate("Hi", method=Vote(5), require=lambda _, text: "x" not in text, max_tokens=20).text == "2"


def test_it_stops_once_the_leader_is_safe():
    steerer = by_row(*["4"] * 3, *["On and on " * 30 + "5"] * 2)
    result = steerer.generate("Hi", method=Vote(5))
    assert (result.text, events(result, "vote")[0]["unfinished"], len(steerer.backend.batches)) == ("4", 2, 1)


def test_an_answer_function_decides_what_is_voted_on():
    assert by_row("ab", "cd", "ce").generate("Hi", method=Vote(3, answer=lambda text: text[0])).text == "cd"
    with pytest.raises(RewardError, match="answer function"):
        by_row("ab").generate("Hi", method=Vote(1, answer=list))
    with pytest.raises(InputError, match="number, text or a function"):
        Vote(answer="digits")
