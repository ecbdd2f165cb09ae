"""Results in OpenAI's shapes."""

from rewardsteer import Result, Update
from rewardsteer.server.replies import ResponseBuilder


def replies(**fields):
    result = Result(method={"name": "sample"}, seed=0, **fields)
    whole, streamed = (ResponseBuilder("tiny", True, "No.", False, [""], 1) for _ in range(2))
    return whole.whole([result])["choices"][0], [c["choices"][0] for c in streamed.chunks(0, Update(result=result))]


def test_thoughts_are_reasoning_content():
    choice, chunks = replies(text="Hi", thoughts="Hmm", finish_reason="stop")
    assert choice["message"] == {"role": "assistant", "content": "Hi", "refusal": None, "reasoning_content": "Hmm"}
    assert [chunk["delta"] for chunk in chunks] == [{"reasoning_content": "Hmm"}, {}]


def test_a_thought_that_never_ends_is_cut_and_not_refused():
    choice, chunks = replies(satisfied=False, unmet=["an answer"], finish_reason="length")
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")
    assert [(chunk["delta"], chunk["finish_reason"]) for chunk in chunks] == [({}, "length")]
