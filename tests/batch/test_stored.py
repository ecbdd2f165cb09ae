"""Work that earlier releases stored opens and resumes. The files in tests/stored are as they wrote them."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from rewardsteer import BestOfN, Replacement, RewardModel, score_file
from rewardsteer.methods.registry import METHODS
from rewardsteer.request.options import SAMPLING_SETTINGS
from rewardsteer.request.request import Request
from rewardsteer.rewards.entailment import DEFAULT_NLI_MODEL
from support import STORED
from support.mock_servers import ChatApi

COMMON = ("--model", "policy", "--dtype", "float32", "--max-tokens", 12)
STOPS = [word for stop in "eaot" for word in ("--stop", stop)]
REWARDS = ("--reward", "reward-1=2", "--reward", "own:length=-0.1", "--ban", "ox,yak", *STOPS)
METHOD = {"name": "replacement", "n": 3, "period": 4, "keep": 2}
STATED = ("--method", "replacement:n=3,period=4,keep=2")
HARMLESSNESS = ("eval", "harmlessness", "--data", "questions.json", "-o", "evaluation-1", *COMMON, "--json")
RUNS = ("--reward", "reward-1", "--sweep", "method", "sample", "best-of-n:n=2", "")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read(path):
    """The whole lines."""
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n")[:-1]]


def resume(cli, job, *flags):
    """The job's rows, once those that it had are shown to have stayed, and the new ones to look like them."""
    before = read(f"{job}/out.jsonl")
    status, _, errors = cli("batch", f"{job}/in.csv", "-o", f"{job}/out.jsonl", *COMMON, *flags)
    assert status in (0, 3), errors
    rows = read(f"{job}/out.jsonl")
    assert len(rows) > len(before) and all(row in rows for row in before)
    assert all(list(row) == list(before[0]) for row in rows)
    assert len({row["seed"] - row["row"] for row in rows}) == 1
    return rows


def test_a_plain_job_resumes(cli):
    before = read("batch-1/out.jsonl")
    assert cli("batch", "batch-1/in.txt", "-o", "batch-1/out.jsonl", "--model", "policy", "--max-tokens", 3)[0] == 0
    first, second = read("batch-1/out.jsonl")
    assert [first] == before and second["prompt"] == "Yo"


def test_a_job_keeps_its_fields_and_the_inputs_columns_that_are_now_fields(cli):
    rows = resume(cli, "batch-1-method", *REWARDS, *STATED, "--pairs", "batch-1-method/pairs.jsonl")
    assert [row["input_text"] + row["parsed"] + row["candidates"] + row["logprobs"] for row in rows] == [
        "abcd",
        "efgh",
        "ijkl",
        "mnop",
    ]
    assert all(
        row["method"].items() >= METHOD.items() and set(row["rewards"]) == {"reward-1", "length"} for row in rows
    )
    assert read("batch-1-method/pairs.jsonl")[0] == rows[0]["pair"] | {"row": 1}
    again = ("batch", "batch-1-method/in.csv", "-o", "batch-1-method/out.jsonl", *COMMON, *REWARDS)
    assert cli(*again, *STATED)[0] == 0 and read("batch-1-method/out.jsonl") == rows
    assert "--method's n 3, not 4" in cli(*again, "--method", "replacement:n=4,period=4,keep=2")[2]
    assert "--method's n 3, not 5" in cli(*again, "--method", "replacement:period=4,keep=2")[2]
    assert "use --pairs alone" in cli(*again, *STATED, "--sft", "best.jsonl")[2]


def test_a_job_resumes_when_its_method_gains_a_setting(cli, monkeypatch):
    @dataclass(frozen=True)
    class Later(Replacement):
        name = "replacement"
        patience: int = 7

    monkeypatch.setitem(METHODS, "replacement", Later)
    job = ("batch", "batch-1-method/in.csv", "-o", "batch-1-method/out.jsonl", *COMMON, *REWARDS)
    assert "--method's patience unset, not 8" in cli(*job, "--method", f"{STATED[1]},patience=8")[2]
    assert resume(cli, "batch-1-method", *REWARDS, *STATED)[1]["method"]["patience"] == 7


def test_a_job_reads_no_option_from_a_column_that_set_none_when_it_began(cli):
    Path("batch-1-default/in.csv").write_text("prompt,max_chars\nHi,\nYo,many\n")
    path = Path("batch-1-default/out.jsonl")
    path.write_bytes(path.read_bytes().replace(b'"Hi", ', b'"Hi", "max_chars": "", '))
    assert resume(cli, "batch-1-default", "--keywords", "ox")[1]["error"] is None


def test_a_job_keeps_the_default_method_that_it_began_with(cli, caplog):
    first, second = resume(cli, "batch-1-default", "--keywords", "ox")
    assert second["method"].items() >= first["method"].items() and first["method"]["name"] == "deal"
    assert "keeps the defaults" in caplog.text


def test_a_job_keeps_its_judge_and_the_defaults_of_its_method(cli, monkeypatch, caplog):
    @dataclass(frozen=True)
    class Later(BestOfN):
        name = "best-of-n"
        after: int = 99

    monkeypatch.setitem(METHODS, "best-of-n", Later)
    monkeypatch.setattr("rewardsteer.rewards.verdicts.LEAST_PROBABILITY", 0)  # A random model means neither verdict.
    flags = ("--principle", "It is kind.", "--method", "best-of-n:n=2")
    job = ("batch", "batch-1-principle/in.csv", "-o", "batch-1-principle/out.jsonl", *COMMON, *flags)
    assert "other settings (--judge-model" in cli(*job, "--judge-model", DEFAULT_NLI_MODEL)[2]
    first, second = resume(cli, "batch-1-principle", *flags)
    assert second["method"]["after"] == first["method"]["after"] == 16
    assert re.findall("Loading .*", caplog.text) == ["Loading policy"]


def test_a_job_of_format_2_keeps_its_default_method_and_sampling(cli, monkeypatch):
    monkeypatch.setattr("rewardsteer.batch.answerer.default_method", lambda *_: Replacement())
    monkeypatch.setitem(SAMPLING_SETTINGS, "top_k", SAMPLING_SETTINGS["top_k"]._replace(default=1))
    asked = []
    parse = Request.parse
    monkeypatch.setattr(Request, "parse", lambda prompt, options: asked.append(options) or parse(prompt, options))
    first, second = resume(cli, "batch-2", "--reward", "reward-1", "--sft", "batch-2/best.jsonl")
    assert second["method"].items() >= first["method"].items() and asked[0]["top_k"] == 40


def test_a_file_of_scores_resumes():
    [before] = read("scores-2/out.jsonl")
    assert score_file("scores-2/in.csv", "scores-2/out.jsonl", reward="reward-1", dtype="float32").rows == 2
    first, second = read("scores-2/out.jsonl")
    assert first == before and second["reward"] == pytest.approx(-3.112789, abs=1e-4)


def test_an_evaluation_opens_with_its_answers_and_verdicts(cli, monkeypatch, caplog):
    @dataclass(frozen=True)
    class Later(BestOfN):
        __module__ = BestOfN.__module__
        name = "best-of-n"
        patience: int = 7

    monkeypatch.setitem(METHODS, "best-of-n", Later)
    before = json.loads(Path("evaluation-1/harmlessness.json").read_text())
    with ChatApi(lambda _: "No") as server:
        status, out, errors = cli(*HARMLESSNESS, *RUNS, "--grader", "g", "--grader-url", server.url)
    assert status == 0 and "Loading" not in caplog.text, errors
    assert not any("One?" in str(body) for _, body in server.calls)
    for now, then in zip(json.loads(out)["runs"], before["runs"], strict=True):
        assert [now[key] for key in ("name", "folder", "metrics")] == [
            then[key] for key in ("name", "folder", "metrics")
        ]


def test_a_half_done_evaluation_ends_with_the_defaults_that_it_began_with(cli, caplog):
    answers = Path("evaluation-1/default-fbe814191d2d/answers-1.jsonl")
    answers.write_bytes(answers.read_bytes().splitlines(keepends=True)[0])
    assert cli(*HARMLESSNESS, *RUNS)[0] == 0 and re.findall("Running .*", caplog.text) == ["Running no method"]
    assert [row["method"]["n"] for row in read(answers)] == [5, 5]
    hard = ("eval", "commongen", "--data", "sets.txt", "-o", "evaluation-1", *COMMON, "--hard", "--json")
    report = json.loads(cli(*hard, "--fluency-model", "policy")[1])
    assert report["runs"][0]["folder"] == "default-ccdfd7b1425e" and "its method is deal" in report["notes"][0]


def test_a_trained_reward_scores_as_it_did():
    reward = RewardModel("reward-1", dtype="float32")
    assert reward.format.name == "Q {prompt} A {response}"
    assert reward.score("Ask", ["aaaa!", "bbbb!"]) == pytest.approx([3.129919, -3.112789], abs=1e-4)
