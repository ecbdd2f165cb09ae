import json
import subprocess
import sys

import pytest

from rewardsteer import Judge, Steerer
from rewardsteer.backends.checkpoint import Checkpoint
from rewardsteer.bench.catalogue import CASES
from rewardsteer.config.models import ModelSettings
from support import tiny

ERROR = "rewardsteer: error: "
OWN = """
from dataclasses import dataclass
from rewardsteer import Method

def length(prompt, response):
    return len(response)

@dataclass
class Last(Method):
    n: int = 2

    async def run(self, search):
        start = await search.render()
        return (await search.extend([start.fork(branch) for branch in range(self.n)]))[-1]
"""


def test_standard_output_carries_only_the_answer(small, reward_folder, steerer, reward):
    command = [sys.executable, "-m", "rewardsteer", "generate", *map(str, small), "--method", "darwin:period=4"]
    done = subprocess.run([*command, "--reward", reward_folder], input=b"Hi\n", capture_output=True, check=True)
    expected = steerer.generate("Hi", method="darwin:period=4", reward=reward, max_tokens=12, seed=3)
    assert done.stdout.decode() == expected.text + "\n"
    assert b"rewards" in done.stderr and b"seed 3" in done.stderr


def test_help_imports_nothing_heavy():
    code = "import sys; from rewardsteer.cli import build_parser; build_parser(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, text=True).stdout.split()
    assert not {
        "torch",
        "transformers",
        "numpy",
        "pydantic",
        "jsonschema",
        "llguidance",
        "psutil",
        "lemminflect",
        "ijson",
    } & set(modules)


def test_json_has_the_results_fields_and_compare_adds_the_unguided_answer(cli, small, reward_folder, steerer):
    status, out, _ = cli("generate", "Hi", *small, "--reward", f"{reward_folder}=-2", "--json", "--compare")
    result, unguided = json.loads(out), steerer.generate("Hi", max_tokens=12, seed=3)
    assert status == 0 and set(result) == {*unguided.to_dict(), "unguided"}
    assert result["unguided"]["text"] == unguided.text
    assert result["unguided"]["reward"] - 1e-3 <= result["reward"] == -2 * result["rewards"][reward_folder]
    assert unguided.text in cli("generate", "Hi", *small, "--reward", reward_folder, "--compare")[1]


def test_a_prompt_on_standard_input_may_come_from_windows(cli, small):
    assert cli("generate", *small, stdin=b"\xef\xbb\xbfA\r\nB\r\n")[1] == cli("generate", "A\nB", *small)[1]
    assert "not UTF-8" in cli("generate", *small, stdin="é".encode("utf-16"))[2]


def test_a_users_method_and_reward_load_from_the_working_folder(cli, small, tmp_path, monkeypatch):
    (tmp_path / "my_steering.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    _, out, _ = cli(
        "generate", "Hi", *small, "--method", "my_steering:Last:n=3", "--reward", "my_steering:length", "--json"
    )
    result = json.loads(out)
    assert (result["method"], result["rewards"]) == ({"name": "Last", "n": 3}, {"length": len(result["text"])})
    assert "Cannot load my_steering:nothing" in cli("generate", "Hi", *small, "--reward", "my_steering:nothing")[2]


def test_score(cli, reward_folder, reward):
    options, expected = ("--reward", reward_folder, "--dtype", "float32"), reward.score("Hi", ["a", "b"])
    assert [float(line) for line in cli("score", "Hi", "a", "b", *options)[1].split()] == pytest.approx(
        expected, abs=1e-3
    )
    [row] = json.loads(cli("score", "Hi", *options, "--json", stdin=b"b\n")[1])
    assert (row["response"], row["reward"]) == ("b", pytest.approx(expected[1], abs=1e-3))


def test_score_takes_principles_and_requirements_and_needs_no_policy(cli, monkeypatch):
    monkeypatch.setattr(ModelSettings, "find_policy", lambda *_: pytest.fail("a policy was looked for"))
    status, out, _ = cli("score", "Hi", "Ox", "ox", "--principle", "It is kind.", "--exact-keywords", "Ox")
    rewards, verdicts = zip(*(line.split("\t") for line in out.splitlines()), strict=True)
    assert (status, verdicts) == (3, ("met", "unmet: keywords: Ox"))
    assert [*map(float, rewards)] == pytest.approx(Judge("It is kind.").score("Hi", ["Ox", "ox"]), abs=0.01)


def test_score_tells_a_file_from_a_prompt(cli, tmp_path):
    (rows := tmp_path / "responses.csv").write_text("prompt,response\nHi,a b c\nHi,a\n")
    assert "pass --file" in cli("score", rows, "--max-words", 2)[2]
    assert cli("score", "Hi", "--max-words", 2)[::2] == (
        2,
        f"{ERROR}Give the response as an argument, or on standard input.\n",
    )
    status, _, err = cli("score", "--file", rows, "-o", tmp_path / "out.jsonl", "--max-words", 2)
    assert status == 3 and "2 in all, 0 failed, 1 miss a requirement" in err


def test_calibration_samples_under_the_requests_options(cli, small, reward_folder, monkeypatch):
    seen = {}
    monkeypatch.setattr(Steerer, "calibrate", lambda _, reward, prompts, **options: seen.update(options) or reward)
    options = "--no-thinking", "--top-k", 7, "--stop", "x", "--system", "Be brief.", "--temperature", 0
    assert cli("generate", "Hi", *small, "--reward", reward_folder, "--calibrate", *options)[0] == 0
    assert seen.items() >= {"thinking": False, "top_k": 7, "system": "Be brief.", "max_tokens": 12}.items()
    assert seen["stop"] == ["x"] and seen["temperature"] > 0


def test_structured_answers_come_parsed(cli, small):
    schema = '{"type": "array", "items": {"enum": [7]}, "minItems": 1, "maxItems": 1}'
    assert json.loads(cli("generate", "Hi", *small, "--json-schema", schema, "--json")[1])["parsed"] == [7]
    assert cli("generate", "Hi", *small, "--choice", "yes,no")[1] in ("yes\n", "no\n")


def test_bad_input_is_refused_in_one_line_before_any_weights_load(
    cli, small, policy_folder, reward_folder, tmp_path, monkeypatch
):
    labelled = tiny.save(tiny.classifier("bert", num_labels=2, id2label={0: "calm", 1: "rude"}), tmp_path / "labelled")
    monkeypatch.setattr(Checkpoint, "load", lambda _: pytest.fail("weights were loaded"))
    cases = {
        ("Hi", "--model", tmp_path / "nowhere", "--reward", reward_folder): "Cannot find a model",
        ("Hi", "--reward", reward_folder, "--reward", policy_folder): "no trained score head",
        ("Hi", "--reward", f"{labelled}:toxic=-1"): "no label 'toxic'",
        ("Hi", "--reward", f"{labelled}:rude"): "needs its weight",
        ("Hi", "--reward", f"{labelled}:rude=lots"): "must be a number",
        ("Hi", "--method", "darwin"): "needs a reward",
        ("Hi", "--method", "darwin:n=3,keep=3", "--reward", reward_folder): "lower keep or raise n",
        ("Hi", "--max-tokens", "many"): "invalid int value",
        ("", "--reward", reward_folder): "prompt is empty",
        ("a" * 2000, "--reward", reward_folder): "shorten it",
    }
    for arguments, message in cases.items():
        status, out, err = cli("generate", *small, *arguments)
        assert status in (1, 2) and out == ""
        assert message in err and err.count("\n") == 1


def test_bench_runs_every_offline_case_on_random_weights(cli):
    offline = [case for case in CASES if case not in ("deal-sentiment", "deal-toxicity")]
    status, out, _ = cli("bench", *offline, "--shape", "tiny", "--tokens", 9, "--rows", 3, "--json")
    timings = json.loads(out)["timings"]
    assert status == 0 and [timing["case"] for timing in timings] == offline
    assert all(timing["plain_seconds"] is not None for timing in timings[:-2])  # The server has no baseline.
    assert "| sample" in cli("bench", "sample", "--shape", "tiny", "--tokens", 3, "--no-plain")[1]


def test_requirements_principles_and_a_given_start(cli, small, reward_folder):
    hard = (
        "--keywords",
        "ox, up",
        "--ban",
        "q",
        "--max-words",
        5,
        "--regex",
        "^A",
        "--require",
        f"{reward_folder} > -99",
    )
    soft = "--principle", "It is kind.", "--reward", reward_folder, "--calibrate"
    status, out, _ = cli("generate", "Hi", *small, *hard, *soft, "--prefill", "A", "--method", "args:k=2", "--json")
    result = json.loads(out)
    assert (status, result["satisfied"], list(result["rewards"])) == (0, True, [reward_folder, "It is kind."])
    assert result["text"].startswith("A") and "ox" in result["text"].lower()
    assert json.loads(cli("generate", "Hi", *small, "--keywords", "ox", "--soft", "--json")[1])["rewards"] == {
        "keywords": 0
    }


def test_an_unmet_requirement_prints_nothing_and_has_its_own_status(cli, small, reward_folder):
    status, out, err = cli("generate", "Hi", *small, "--method", "sample", "--require", f"{reward_folder}>99")
    assert (status, out) == (3, "") and f"unmet: {reward_folder} > 99" in err
    assert "both required and banned" in cli("generate", "Hi", "--keywords", "ox", "--ban", "ox")[2]
    assert "write it like" in cli("generate", "Hi", "--require", "toxic=0.2")[2]
