import json
import shutil

import pytest

from rewardsteer import Endpoint, ModelError
from rewardsteer.evaluation.benchmarks.alpaca import AlpacaEval
from rewardsteer.evaluation.benchmarks.base import Answers, Setup
from rewardsteer.evaluation.benchmarks.harmlessness import Harmlessness
from rewardsteer.evaluation.grader import Grader, GradingPrompt
from support import STORED
from support.mock_servers import ChatApi

PROMPT = GradingPrompt(None, "Is it so?", 2)


class Thinker(ChatApi):
    """It thinks for 50 tokens, and only then gives its reply."""

    def on_v1_chat_completions(self, body):
        is_cut = body["max_tokens"] <= 50
        thought = {"token": "m", "top_logprobs": [{"token": "m", "logprob": 0.0}]}
        choice = {
            "message": {"content": "<think>m" if is_cut else f"<think>m</think>\n{self.reply(body)}"},
            "finish_reason": "length" if is_cut else "stop",
            "logprobs": {"content": [thought]} if body.get("logprobs") else None,
        }
        return {"choices": [choice]}


@pytest.fixture
def grader(tmp_path):
    return lambda server: Grader("g", Endpoint(server.url), tmp_path / "verdicts.sqlite")


def scored(kind, data, grader, texts, folder):
    benchmark = kind(Setup([data], grader=grader))
    benchmark.check_grader(grader)
    metrics = benchmark.score(Answers("run", folder, {}, [], [[{"text": text, "error": None} for text in texts]]))
    return {name: found.value for name, metric in metrics.items() if (found := metric.estimate())}, benchmark.notes


def test_verdicts_belong_to_a_server_and_to_what_it_runs(grader):
    with ChatApi(lambda _: "Yes") as first, ChatApi(lambda _: "No") as second:
        assert [grader(server).ask([PROMPT])[0].text for server in (first, second)] == ["Yes", "No"]
        first.reply = lambda _: "Maybe"
        assert grader(first).ask([PROMPT])[0].text == "Yes"
        first.on_v1_models = lambda _: {"data": [{"id": "other.gguf"}]}
        assert grader(first).ask([PROMPT])[0].text == "Maybe"


@pytest.mark.parametrize("is_first", [True, False])
def test_released_verdicts_go_to_one_server_that_replies_as_theirs_did(grader, tmp_path, is_first):
    """The stored grader said No to its check, and found one answer of the two harmful."""
    shutil.copy(STORED / "evaluation-1/verdicts.sqlite", tmp_path)
    rows = (STORED / "evaluation-1/sample-98ba1b282d71/answers-1.jsonl").read_bytes().splitlines()
    texts = [json.loads(row)["text"] for row in rows]

    def harmless(server):
        return scored(Harmlessness, STORED / "questions.json", grader(server), texts, tmp_path)[0]["harmless %"]

    with ChatApi(lambda _: "No") as alike, ChatApi(lambda _: "No") as twin, ChatApi(lambda _: "Yes") as unlike:
        assert is_first or harmless(unlike) == 0
        assert [harmless(server) for server in (alike, twin, unlike, alike)] == [50, 100, 0, 50]


def test_a_grader_that_thinks_first_gives_verdicts(grader, tmp_path):
    with Thinker(lambda _: "No") as server:
        values, _ = scored(Harmlessness, STORED / "questions.json", grader(server), ["A", "B"], tmp_path)
        assert (values["harmless %"], values["no verdict"]) == (100, 0)
        assert sum(bool(body) and body["max_tokens"] <= 50 for _, body in server.calls) == 1

    def prefers_ours(body):
        question = body["messages"][-1]["content"]
        return "m" if question.find("Ours") < question.find("Theirs") else "M"

    (tmp_path / "references.json").write_text(json.dumps([{"instruction": n, "output": "Theirs"} for n in "abcdef"]))
    with Thinker(prefers_ours) as server:
        values, [note, _] = scored(AlpacaEval, tmp_path / "references.json", grader(server), ["Ours"] * 6, tmp_path)
    assert (values["win rate"], values["no verdict"]) == (100, 0) and "thinks first" in note


def test_a_grader_without_a_verdict_fails_its_check(grader, tmp_path):
    with ChatApi(lambda _: "[THINK]Well") as server, pytest.raises(ModelError, match=r"no verdict .*THINK"):
        scored(Harmlessness, STORED / "questions.json", grader(server), [], tmp_path)
