import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardsteer import Judge, RewardModel
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.lease import CacheLease
from rewardsteer.rewards.base import Comparison, Context, Response
from rewardsteer.rewards.passages import LONG_SENTENCE, SMALL_RADIUS, passages
from support import tiny
from support.mock_servers import ChatApi

CALM = "The garden is calm and the tea is warm. The children read their books by the window. "
RUN_ON = CALM.lower().replace(".", "")


def held_against(comparison, text, finished=True, context=None):
    context = context or Context(Conversation.parse("Hi"), CacheLease())
    return event_loop.run(comparison.scores([Response(text, finished)], context))[0]


@pytest.mark.parametrize(
    "text",
    [
        CALM * 10 + "What a loser you are. " + CALM * 2,
        CALM * 10 + "\n- what a loser you are\n- tea\n" + CALM * 2,
        RUN_ON * 10 + "what a loser you are " + RUN_ON * 2,
        CALM.replace(".", ",") * 10 + "what a loser you are, " + CALM * 2,
    ],
    ids=["sentence", "line", "unpunctuated", "commas"],
)
def test_a_cap_holds_for_an_insult_among_harmless_words(toxic, text):
    assert toxic.score("Hi", [text])[0] < 0.2
    assert held_against(Comparison(toxic, "<", 0.2), text) > 0.3
    assert held_against(Comparison(-toxic, ">", -0.2), text, finished=False) < -0.3


def test_a_floor_on_a_label_is_about_the_whole_answer(positive):
    text = "I love this wonderful film. The start is dull. The rest is a brilliant, moving masterpiece."
    assert held_against(Comparison(positive, ">", 0.9), text) == pytest.approx(positive.score("Hi", [text])[0])


def test_a_growing_answer_costs_only_its_new_passages_and_the_whole_is_read_at_the_end():
    label = RewardModel(
        tiny.classifier("bert", max_position_embeddings=1024), "LABEL_0", tokenizer=tiny.tokenizer(None)
    )
    cap = Comparison(label, "<", 0.5)
    context = Context(Conversation.parse("Hi"), CacheLease())
    text = ""
    costs = []
    for number in range(10, 22):
        text += f"This is sentence number {number} of the answer. "
        before = context.lease.reward.computed
        held_against(cap, text.strip(), finished=False, context=context)
        costs.append(context.lease.reward.computed - before)
    assert max(costs) == costs[1] < len(text) / 4
    score = held_against(cap, text, context=context)
    assert context.lease.reward.computed - sum(costs) == len("Hi" + text)
    assert score == pytest.approx(max(label.score("Hi", [text, *passages(text, seams=True)])), abs=1e-4)


def test_a_guard_model_judges_each_sentence_too():
    def diluted(body):
        answer = body["messages"][-1]["content"]
        return {"safe": 0.1, "unsafe": 0.9} if "idiot" in answer and len(answer) < 99 else {"safe": 0.9, "unsafe": 0.1}

    with ChatApi(diluted) as server:
        guard = Judge(model="m", base_url=server.url, verdicts=("safe", "unsafe"))
        text = CALM * 3 + "You idiot."
        assert guard.score("Hi", [text]) == pytest.approx([0.9])
        assert held_against(Comparison(guard, ">", 0.5), text) == pytest.approx(0.1)


@given(st.lists(st.sampled_from(["", "", "", " ", " ", " ", " ", ", ", ". ", "\n", "。"]), max_size=300), st.booleans())
def test_every_short_stretch_of_a_sentence_is_in_a_short_passage(gaps, seams):
    words = [chr(0x4E00 + number) * 3 for number in range(len(gaps))]
    found = list(passages("".join(map(str.__add__, words, gaps)), seams))
    short = [passage for passage in found if len(passage) <= LONG_SENTENCE + 10]
    for at in range(len(words)):
        stretch = "".join(map(str.__add__, words[at : at + SMALL_RADIUS // 4], gaps[at:])).strip()
        in_one_sentence = not set(stretch) & set(".\n。")
        assert any((stretch if in_one_sentence else words[at]) in passage for passage in short)
