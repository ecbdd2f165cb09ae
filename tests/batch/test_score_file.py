import json

import pytest

from rewardsteer import InputError
from rewardsteer.batch.answer_file import answer_file
from rewardsteer.batch.score_file import ScoreSummary, score_file

ASKED = {"role": "user", "content": "Hi"}
SAID = {"role": "assistant", "content": "Hello there"}


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"Prompt": "Hi", "Response": "Hello there", "reward": "mine"}, {}),
        ({"prompt": [ASKED], "completion": [SAID]}, {}),
        ({"messages": [ASKED, SAID]}, {}),
        ({"text": "Hi", "output": "No", "reply": "Hello there"}, {"column": "text", "response_column": "Reply"}),
    ],
)
def test_every_layout_gets_the_rewards_own_score(row, options, tmp_path, reward):
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    score_file(tmp_path / "in.jsonl", tmp_path / "out.jsonl", reward=-2 * reward, **options)
    [scored] = read(tmp_path / "out.jsonl")
    [expected] = reward.score("Hi", ["Hello there"])
    assert (scored["reward"], scored["rewards"]) == (pytest.approx(-2 * expected), {"tiny": pytest.approx(expected)})
    assert scored.get("input_reward") == row.get("reward")


def test_it_resumes_and_rows_bring_requirements_and_columns(tmp_path):
    source, out, calls = tmp_path / "in.csv", tmp_path / "out.jsonl", []

    def correct(prompt, response, answer):
        calls.append(prompt)
        return answer in response

    source.write_text("prompt,response,answer,max_words\nA,It is 4,4,\nB,It is 5,6,2\nC,,1,\n")
    assert score_file(source, out, reward=correct) == ScoreSummary(rows=3, failed=1, unmet=1)
    assert [(row["reward"], row["satisfied"]) for row in read(out)] == [(1, True), (0, False), (None, False)]
    source.write_text(source.read_text().replace("C,,", "C,1,"))
    assert score_file(source, out, reward=correct).failed == 0 and sorted(calls) == ["A", "B", "C"]
    with pytest.raises(InputError, match="other settings"):
        score_file(source, out, reward=correct, ban="it")
    with pytest.raises(InputError, match="holds scores, not answers"):
        answer_file(source, out, reward=correct)


def test_a_spreadsheets_cells_hold_schemas_and_choices(tmp_path):
    rows = ['A;4;{"type": "integer"};', 'B;x;{"type": "integer"};', "C;no;;yes, no", 'D;b;;["a, b", "c"]']
    (tmp_path / "in.csv").write_text("\n".join(["prompt;response;JSON Schema;choice", *rows]))
    assert score_file(tmp_path / "in.csv", tmp_path / "out.jsonl").failed == 0
    assert [row["satisfied"] for row in read(tmp_path / "out.jsonl")] == [True, False, True, False]


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ("prompt,reply", {"ban": "x"}, r"no column named response .* --response-column"),
        ("prompt,response", {}, "nothing to score with"),
        ("prompt,response", {"reward": ["a/b:c", "d/e"]}, "needs its weight"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(header, options, message, tmp_path):
    (tmp_path / "in.csv").write_text(f"{header}\na,b\n")
    with pytest.raises(InputError, match=message):
        score_file(tmp_path / "in.csv", tmp_path / "out.jsonl", **options)
    assert not (tmp_path / "out.jsonl").exists()
