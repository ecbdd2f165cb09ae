import pytest

from rewardsteer import Darwin
from rewardsteer.methods.darwin.instruction import Instruction
from support import scripted
from support.scripted import END, events

CODE = "```python\ndef f(x):\n    return  x\n```"
ARTICLE = "The river rose overnight. " * 30


def mutations(reply, prompt="Go", context=4096, **settings):
    def script(instruction, _, row):
        return "ok" + END if row.max_new == 7 else reply

    steerer = scripted.steerer(script, context=context)
    result = steerer.generate(prompt, method=Darwin(3, period=None, **settings), reward=lambda *_: 0, max_tokens=7)
    return steerer.backend.batches[0], [(e["instruction"], e["failure"]) for e in events(result, "mutation")]


def test_each_row_is_asked_for_one_rewrite_with_its_first_words_given():
    asked, found = mutations(' "Go far"\nand more')
    assert [(instruction[-11:], answer) for instruction, answer, _ in asked] == [
        ("Request: Go", "Rewritten request:")
    ] * 3
    assert found == [("Go far", None)] * 3


@pytest.mark.parametrize(
    ("reply", "failure"), [(" \n", "it was empty"), (" Go" + END, "it was unchanged"), ("la " * 99, "it did not end")]
)
def test_a_failed_mutation_is_its_parent_and_shows_in_the_trace(reply, failure):
    assert mutations(reply)[1] == [("Go", failure)] * 3


def test_a_mutation_prompt_past_the_context_fails_the_mutation_alone():
    assert all(text == "Go" and "the model reads 60" in failure for text, failure in mutations("x", context=60)[1])


def test_the_list_form_asks_once():
    asked, found = mutations(" One\n\n2) Two" + END, mutation="list")
    assert len(asked) == 1
    assert found == [("One", None), ("Two", None), ("Go", "the list was too short")]


@pytest.mark.parametrize(("form", "reply"), [("list", "Sure:\n1. A\n2. A\n3. A\n4. B"), ("rewrite", "\nA" + END)])
def test_a_users_prompt_is_used_to_the_letter(form, reply):
    asked, found = mutations(reply, "Go {n}", mutation=form, mutation_prompt="Give {n} of {instruction} as {json}")
    assert asked[0][:2] == ("Give 3 of Go {n} as {json}", "")
    assert [failure for _, failure in found] == [None] * 3


@pytest.mark.parametrize(
    ("text", "request_part"),
    [
        (f"Fix this function.\n{CODE}", "Fix this function."),
        (f"{CODE}\nExplain what it does.", "Explain what it does."),
        (f"Summarise:\n\n{ARTICLE}\nWho knew?", "Summarise:"),
        (f"{ARTICLE}\n\nList the main points.", "List the main points."),
        (f"Summarise this. {ARTICLE}", "Summarise this."),
        ("| a | b |\n| 1 | 2 |\nWhich is larger?", "Which is larger?"),
        ('Translate "the cat sat" into French.', None),
        ("Correct the grammar: he go home", None),
        ("Solve 3x+10=5(x-2).", None),
    ],
)
def test_material_reaches_the_beam_unchanged(text, request_part):
    instruction = Instruction.of(text)
    assert instruction.request == (request_part or text)
    assert instruction.rewritten("First try").rewritten("Do it well.").text == f"{text}\n\nDo it well."


def test_a_rewrite_that_keeps_the_material_replaces_the_instruction():
    rewrite = 'Put "the cat sat" into plain French.'
    assert Instruction.of('Translate "the cat sat".').rewritten(rewrite).text == rewrite


def test_smollm2_rewrites_the_request_that_it_was_given(smol):
    result = smol.generate("How do volcanoes form?", method="darwin", reward=lambda *_: 0, max_tokens=2, seed=0)
    rewrites = [event["instruction"] for event in events(result, "mutation") if not event["failure"]]
    assert len(set(rewrites)) >= 3
    assert all("volcan" in rewrite.lower() for rewrite in rewrites)


@pytest.mark.parametrize(
    ("prompt", "failure"), [("Why is tea hot?", "it copies from an example"), ("My interview", None)]
)
def test_a_mutation_that_takes_its_subject_from_our_examples_fails(prompt, failure):
    steerer = scripted.steerer(
        lambda asked, *_: " Job interview tips?\n" if asked.startswith("Rewrite") else "Ok" + END
    )
    result = steerer.generate(prompt, method=Darwin(2, period=None), reward=lambda *_: 0)
    assert {event["failure"] for event in events(result, "mutation")} == {failure}
