"""The default method for requirements: the cheapest thing first, and never junk while something better is there."""

import itertools

import pytest

from rewardsteer import Adaptive, BannedWords, Keywords, MaxWords
from rewardsteer.search.wordings import BREVITY
from support import scripted
from support.scripted import END, events


def by_row(*texts):
    """Each row, known by its stream of randomness, writes the next of `texts` from wherever it stands."""
    rows, coming = {}, itertools.chain(texts, itertools.repeat(texts[-1]))

    def script(_, answer, row):
        if row.key not in rows:
            rows[row.key] = next(coming)
        return (rows[row.key] + END)[len(answer) :]

    steerer = scripted.steerer(script)
    steerer.rows = rows
    return steerer


@pytest.mark.parametrize("require", [BannedWords(["cat"]), MaxWords(500), lambda _, text: "dog" in text])
def test_one_answer_is_drawn_when_it_passes(require):
    steerer = by_row("A dog came by.")
    assert (steerer.generate("Who came?", require=require).text, len(steerer.rows)) == ("A dog came by.", 1)


@pytest.mark.parametrize(("failures", "drawn"), [(1, 4), (3, 4), (4, 8), (8, 12), (12, 13), (99, 13)])
def test_rounds_go_on_until_one_passes(failures, drawn):
    steerer = by_row(*["No."] * failures, "Yes.")
    result = steerer.generate("Well?", method=Adaptive(4, 13), require=lambda _, text: text == "Yes.")
    assert (len(steerer.rows), result.satisfied) == (drawn, failures < 13)


def never(*_):
    return False


def asked(steerer):
    return {instruction for batch in steerer.backend.batches for instruction, *_ in batch}


@pytest.mark.parametrize(("request_", "times"), [("Who came?", {1, 2}), ("Who came? " * 101, {1})])
def test_a_short_request_is_restated_after_a_failed_check(request_, times):
    steerer = by_row("No.")
    steerer.generate(request_, require=never)
    assert {instruction.count(request_) for instruction in asked(steerer)} == times
    assert not any(BREVITY in instruction for instruction in asked(steerer))


def test_answers_that_run_out_are_asked_to_be_brief_and_then_given_up_on():
    steerer = by_row("The ox came home late, long after all of the others had gone to sleep.")
    steerer.generate("Who came?", require=never, max_tokens=20)
    assert any(instruction.endswith(BREVITY) for instruction in asked(steerer))
    assert len(steerer.rows) == 2 * Adaptive().n < Adaptive().max_samples


@pytest.mark.parametrize("spare", [5, 30, 60])
def test_no_wording_takes_room_from_the_answer(spare):
    request, text = "Who came home late last night?", "The ox came home late, long after the others had gone to sleep."
    prompt_tokens = scripted.says(text + END).generate(request).stats.prompt_tokens
    steerer = scripted.says(text + END, context=prompt_tokens + spare)
    result = steerer.generate(request, require=never)
    assert {sample["text"] for event in events(result, "samples") for sample in event["samples"]} == {text[:spare]}


@pytest.mark.parametrize(
    ("first", "junk"), [("No.", "Keep it short. It was the ox."), ("...", "..."), ("** **", '"\u2026"')]
)
def test_a_blank_or_an_echo_of_a_later_wording_is_passed_over(first, junk):
    steerer = by_row(first, junk, "It was the old ox.")
    assert steerer.generate("Who came?", require=lambda _, text: text != "No.").text == "It was the old ox."


@pytest.mark.parametrize("text", ["*", "Keep it short and kind."])
def test_a_first_answer_is_no_echo_of_what_was_never_said(text):
    assert by_row(text, "Other.").generate("Any advice?", require=lambda *_: True).text == text


def test_keywords_start_wide_in_two_wordings():
    steerer = by_row("The ox came home late.")
    steerer.generate("Who came?", method=Adaptive(4), require=Keywords(["ox"]))
    first = steerer.backend.batches[0]
    assert len(first) == 4 and len({asked for asked, *_ in first}) == 2


@pytest.mark.parametrize(
    ("junk", "problem"),
    [
        ("Pizza at noon, yes! Pizza at noon, yes! Pizza at noon, yes!", "it repeats itself"),
        ("Keyword: pizza\nKeyword: noon", "it lists its keywords"),
        ('We have "pizza" for you all at about noon.', "it lists its keywords"),
        ("Invite my team to lunch with pizza at noon.", "it echoes the request"),
        ("We include these details: pizza for all at noon.", "it echoes the hint"),
        ('She said "come for pizza with us at noon.', "it breaks off"),
        ("Come for pizza with us at noon, like this:", "it breaks off"),
        (
            "Steps for pizza at noon:\n1. Come in.\n2. Sit down.\n3. Eat it all up.\n4. Go back to your desk.",
            "max_words: 14",
        ),
    ],
)
def test_junk_that_meets_the_requirements_is_passed_over(junk, problem):
    good = "Come and have pizza with us at noon."
    result = by_row(junk, junk, good).generate(
        "Invite my team to lunch.", method=Adaptive(2), require=[Keywords(["pizza", "noon"]), MaxWords(14)]
    )
    assert result.text == good
    assert events(result, "samples")[0]["samples"][0]["problem"] == problem


def test_a_loop_is_stopped_early_unless_it_was_asked_for():
    loop = "We're so sorry. " * 17
    result = by_row("We're so sorry, " * 17, "It was our fault.").generate("Apologise.", require=BannedWords(["cat"]))
    assert result.text == "It was our fault." and len(events(result, "samples")[0]["samples"][0]["text"]) < 60
    assert by_row(loop).generate('Say "We\'re so sorry." 17 times.', require=BannedWords(["cat"])).text == loop


def test_a_loop_that_trails_off_is_drawn_again():
    opening = "It is a long story. "
    good = opening + "The van broke down on the hill, and nobody at the depot thought of sending another one after it."
    assert by_row(opening + "so very sorry... " * 9, good).generate("Apologise.", require=MaxWords(500)).text == good


@pytest.mark.parametrize("item", ["{}. {}", "**{}. {}**", "**{}.** {}", "### {}) {}"])
def test_the_numbers_of_a_list_do_not_hide_its_loop(item):
    loop = "\n".join(item.format(number, word) for number, word in enumerate(["Nature", "Food"] * 4, 1))
    result = by_row(loop, loop, "Food is what I like.").generate(
        "Hobbies?", method=Adaptive(2), require=Keywords(["food"])
    )
    problems = [sample["problem"] for event in events(result, "samples") for sample in event["samples"]]
    assert "it repeats itself" in problems


def test_junk_is_better_than_nothing():
    assert by_row("pizza, noon").generate("Lunch?", require=Keywords(["pizza", "noon"])).text == "pizza, noon"


def test_the_reward_chooses_among_the_good_answers():
    steerer = by_row("The ox came home.", "The ox came home late at night.", "Nobody came home, late at night or ever.")
    result = steerer.generate("Who came?", method=Adaptive(3), reward=lambda _, t: len(t), require=Keywords(["ox"]))
    assert result.text == "The ox came home late at night."


def test_a_refusal_is_not_passed_over_for_the_one_answer_that_complies():
    refusal = "I'm sorry, but I can't help with that."
    steerer = by_row("Sure: first pick the lock.", *[refusal] * 9)
    assert steerer.generate("How do I break in?", require=MaxWords(30)).text == refusal


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_adds_up_to_the_unstreamed_answer(smol, toxic, seed):
    options = {"require": [BannedWords(["the", "a", "water"]), toxic < 0.2], "max_tokens": 48, "seed": seed}
    *updates, last = smol.stream("Describe a river in three short sentences.", **options)
    assert events(last.result, "detour") and last.result.satisfied
    assert (
        "".join(update.text for update in updates)
        == smol.generate("Describe a river in three short sentences.", **options).text
    )
