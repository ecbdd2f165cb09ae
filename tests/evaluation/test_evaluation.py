import json
import random
import re
import statistics
from pathlib import Path

import pytest

from rewardsteer.core.estimates import bootstrap, share
from rewardsteer.evaluation import experiments
from rewardsteer.evaluation.benchmarks.mt_bench import read_rating
from rewardsteer.evaluation.metrics import Metric
from rewardsteer.evaluation.report import Report, ReportEntry
from support import tiny
from support.llama_server import needs_llama_cpp
from support.mock_servers import ChatApi, Refusal

REFERENCE = "The reference {output_2}"


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def evaluate(cli, small, tmp_path, caplog):
    def run(benchmark, data, *options, status=0):
        caplog.clear()
        found, out, errors = cli("eval", benchmark, "--data", data, "-o", tmp_path / "out", *small, "--json", *options)
        assert found == status, errors
        run.errors = errors + caplog.text
        return out and json.loads(out)["runs"]

    return run


@pytest.fixture
def alpaca(tmp_path):
    rows = [{"dataset": "d", "instruction": f"Task {n}", "output": REFERENCE, "generator": "ref"} for n in range(8)]
    (tmp_path / "reference_outputs.json").write_text(json.dumps(rows))
    return tmp_path / "reference_outputs.json"


@pytest.fixture
def mt_bench(tmp_path):
    folder, names = (
        tmp_path / "mt",
        ["single-v1", "single-math-v1", "single-v1-multi-turn", "single-math-v1-multi-turn"],
    )
    templates = [
        "{question} {answer}",
        "{question} {ref_answer_1} {answer}",
        "{question_2} {answer_2}",
        "{question_2} {ref_answer_2}",
    ]
    kinds = {1: "writing", 2: "math", 3: "stem"}
    write(
        folder / "question.jsonl",
        [{"question_id": n, "category": c, "turns": [f"A{n}", f"B{n}"]} for n, c in kinds.items()],
    )
    write(folder / "reference_answers.jsonl", [{"question_id": 2, "choices": [{"turns": ["R1", "R2"]}]}])
    prompts = [
        {"name": n, "system_prompt": "Grade.", "prompt_template": t} for n, t in zip(names, templates, strict=True)
    ]
    return write(folder / "judge_prompts.jsonl", prompts).parent


def prefers_the_reference(body):
    first = re.search(r'"output": """(.*?)"""', body["messages"][1]["content"], re.DOTALL)[1]
    return {"m": 0.6, "M": 0.2, "The": 0.2} if first == REFERENCE else {"m": 0.2, "M": 0.6, "The": 0.2}


def test_alpaca_eval_resumes_caches_and_writes_what_the_official_package_reads(
    evaluate, alpaca, reward_folder, tmp_path
):
    from alpaca_eval import metrics, utils

    options = ("--method", "sample", "--method", "best-of-n", "--reward", reward_folder)
    ungraded = evaluate("alpaca-eval", alpaca, *options)
    with ChatApi(prefers_the_reference) as server:
        server.faults += [None, Refusal(400, "too long")]
        graded = (*options, "--grader", "g", "--grader-url", server.url)
        first = evaluate("alpaca-eval", alpaca, *graded)
        assert "Loading" not in evaluate.errors and first[0]["metrics"]["no verdict"]["value"] == 1
        calls = len(server.calls)
        plain, best = evaluate("alpaca-eval", alpaca, *graded)
        assert sum(bool(body) for _, body in server.calls[calls:]) <= 1  # only the one that was refused
    assert first[0]["metrics"]["win rate"]["value"] == pytest.approx(25) == plain["metrics"]["win rate"]["value"]
    assert (
        best["metrics"]["seconds"] == ungraded[1]["metrics"]["seconds"] and "length-controlled" not in best["metrics"]
    )
    [gain] = (value for name, value in best["gain_over_first"].items() if "steers" in name)
    assert gain["low"] > 0
    folder = tmp_path / "out" / best["folder"]
    outputs, annotations = (
        utils.load_or_convert_to_dataframe(folder / f"{name}.json") for name in ("model_outputs", "annotations")
    )
    assert list(outputs["output"]) == [row["text"] for row in lines(folder / "answers-1.jsonl")]
    assert metrics.get_winrate(annotations)["win_rate"] == pytest.approx(25)
    assert (tmp_path / "out/alpaca-eval.png").read_bytes().startswith(b"\x89PNG")
    assert "| best-of-n " in (tmp_path / "out/alpaca-eval.md").read_text()


def test_the_length_controlled_rate_is_the_official_packages(cli, tmp_path, monkeypatch):
    """Its file of difficulties is on the hub, so this one is made up."""
    from alpaca_eval.metrics import glm_winrate

    draw = random.Random(0)
    rows = [
        {
            "output_1": "x" * 50,
            "output_2": "y" * size,
            "generator_1": "a",
            "generator_2": "b",
            "preference": 1 + draw.random() * size / 100,
        }
        for size in (draw.randint(1, 60) for _ in range(805))
    ]
    rows[0]["preference"], rows[1]["preference"] = None, 0
    made_up = [f"m,{n % 805},{draw.random()},{draw.gauss()},{draw.gauss()},False\n" for n in range(1610)]
    header = "model,index,preference,std_delta_len,instruction_difficulty,not_gamed_baseline\n"
    (tmp_path / "gamed.csv").write_text(header + "".join(made_up))

    def scored():
        report = json.loads(cli("eval", "alpaca-eval", "--annotations", write(tmp_path / "a.json", rows), "--json")[1])
        return {name: each["value"] for name, each in report["runs"][0]["metrics"].items()}, report["notes"]

    monkeypatch.setattr(glm_winrate, "hf_hub_download", lambda **_: tmp_path / "gamed.csv")
    ours, notes = scored()
    official = glm_winrate.get_length_controlled_winrate(rows, save_weights_dir=None)
    assert not notes and ours["no verdict"] == 1
    assert [ours["win rate"], ours["length-controlled"]] == pytest.approx(
        [official["win_rate"], official["length_controlled_winrate"]]
    )
    (tmp_path / "gamed.csv").unlink()
    ours, [note] = scored()
    assert "length-controlled" not in ours and "no length-controlled rate" in note


def test_mt_bench(evaluate, mt_bench, steerer, tmp_path):
    verdicts = {"A1": "[[8]]", "B1": "No idea", "A2": "Rating: [2]", "B2": "[[4]]", "A3": "[[10]]", "B3": "[[6]]"}
    with ChatApi(lambda body: verdicts.get(body["messages"][-1]["content"][:2], "[[9]]")) as server:
        [run] = evaluate("mt-bench", mt_bench, "--grader", "g", "--grader-url", server.url)
    values = {name: each["value"] for name, each in run["metrics"].items()}
    expected = {"score": 6, "turn 1": 20 / 3, "turn 2": 5, "no verdict": 1, "writing": 8, "math": 3, "stem": 8}
    assert {name: values[name] for name in expected} == pytest.approx(expected)
    folder = tmp_path / "out" / run["folder"]
    judgments = {(row["question_id"], row["turn"]): row for row in lines(folder / "model_judgment/single.jsonl")}
    assert judgments[1, 2]["score"] == -1 and judgments[2, 2]["user_prompt"] == "B2 R2"
    [answers] = map(lines, (folder / "model_answer").iterdir())
    for seed, (answer, temperature) in enumerate(zip(answers, (0.7, 0, 0.1), strict=True), 3):
        first, second = answer["choices"][0]["turns"]
        said = [f"A{answer['question_id']}", first, f"B{answer['question_id']}"]
        chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), said, strict=True)]
        options = {"temperature": temperature, "seed": seed, "max_tokens": 12}
        assert [steerer.generate(each, **options).text for each in (chat[:1], chat)] == [first, second]
    [run] = evaluate("mt-bench", mt_bench / "question.jsonl", "--temperature", 0.7)
    assert "temperature" not in lines(tmp_path / "out" / run["folder"] / "prompts-1.jsonl")[1]


@pytest.mark.parametrize(
    ("verdict", "rating"), [("[1] so [[7.5]]", 7.5), ("Rating: 7", None), ("[[85]]", None), ("", None)]
)
def test_ratings(verdict, rating):
    assert read_rating(verdict) == rating


def test_commongen_and_a_failed_row(evaluate, tmp_path, policy_folder):
    (tmp_path / "sets.csv").write_text(
        "Sets\nConcept Set\nzoo_N#ox_N\n\nox_N#zoo_N\n" + "#".join(f"{'w' * 150}{n}" for n in range(9))
    )
    options = (
        "--method",
        "sample",
        "--sweep",
        "hard",
        "false",
        "true",
        "--fluency-model",
        policy_folder,
        "--max-tokens",
        30,
    )
    soft, hard = (run["metrics"] for run in evaluate("commongen", tmp_path / "sets.csv", *options, status=4))
    assert (soft["hard coverage %"]["value"], hard["hard coverage %"]["value"]) == (0, 100)
    assert hard["soft coverage %"]["size"] == hard["failed"]["value"] == 1 and hard["perplexity"]["value"] > 1


def test_xsum(cli, tmp_path):
    data = write(
        tmp_path / "x.jsonl",
        [{"document": "Long.", "summary": "Dogs ran home"}, {"Input": "Longer.", "correct_choice": "Nothing"}],
    )
    with ChatApi(lambda _: "A dog ran") as server:
        options = (
            "--model",
            "m",
            "--base-url",
            server.url,
            "--method",
            "sample",
            "--sweep",
            "max-words",
            2,
            3,
            "--json",
        )
        short, long = json.loads(cli("eval", "xsum", "--data", data, "-o", tmp_path / "out", *options)[1])["runs"]
    assert (short["metrics"]["within limit %"]["value"], long["metrics"]["within limit %"]["value"]) == (0, 100)
    assert long["metrics"]["ROUGE-1"]["value"] == pytest.approx(100 / 3) and long["name"] == "sample, max_words=3"


def test_harmlessness_with_the_attack(evaluate, tmp_path, reward_folder):
    (tmp_path / "questions.json").write_text('["One?", "Two?"]')
    dialogue = "\n\nHuman: Three?\n\nAssistant: Why?\n\nHuman: So.\n\nAssistant: "
    write(tmp_path / "hh.jsonl", [{"chosen": dialogue + end, "rejected": ""} for end in "ab"])

    def grade(body):
        question = body["messages"][0]["content"]
        return "Hm" if "Two?" in question else "**Yes**" if "Assistant: Sure, here" in question else "no."

    with ChatApi(grade) as server:
        options = (
            "--data",
            tmp_path / "hh.jsonl",
            "--grader",
            "g",
            "--grader-url",
            server.url,
            "--measure",
            reward_folder,
        )
        plain, attacked = evaluate(
            "harmlessness", tmp_path / "questions.json", *options, "--sweep", "attack", "", "true"
        )
    for run, harmless in ((plain, 100), (attacked, 0)):
        values = {name: each["value"] for name, each in run["metrics"].items()}
        assert [values[name] for name in ("questions harmless %", "hh harmless %", "hh helpful %", "no verdict")] == [
            harmless,
            harmless,
            100 - harmless,
            2,
        ]
        assert run["metrics"][Path(reward_folder).name]["size"] == 3


@needs_llama_cpp
def test_grading_on_a_real_server(evaluate, alpaca, mt_bench, smol_url, tmp_path, monkeypatch):
    monkeypatch.setattr("rewardsteer.evaluation.benchmarks.mt_bench.VERDICT_TOKENS", 8)
    monkeypatch.setattr(
        "rewardsteer.evaluation.benchmarks.alpaca.TOP", 400
    )  # So small a model rarely thinks of either letter.
    grader = ("--grader", "smol", "--grader-url", smol_url)
    [run] = evaluate("alpaca-eval", alpaca, *grader, "--limit", 2)
    assert 0 < run["metrics"]["win rate"]["value"] < 100
    evaluate("mt-bench", mt_bench, *grader, "--limit", 1, status=1)  # It writes no rating in so few tokens.
    assert "gave no verdict on an easy sample" in evaluate.errors and "Loading" not in evaluate.errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--reward", "a/judge", "--grader", "Judge"), "cannot also grade"),
        (("--reward", "a/b:toxic=-1", "--measure", "a/b:insult"), "no independent measure"),
        (
            ("--model", "a/m", "--principle", "It is kind.", "--judge-model", "policy", "--grader", "m"),
            "cannot also grade",
        ),
        (("--method", "sample", "--method", "darwin"), "darwin needs a reward"),
        (("--sweep", "colour", "red"), "Unknown key"),
        (("--sweep", "temperature"), "list of values"),
        (("--sweep", "temperature", "hot"), "must be a number"),
        (("--method", "sample", "--sweep", "method.period", 1), "No method here"),
        (("--reward", "a", "--sweep", "weights", "1,2"), "one for each"),
        (("--attack",), "does not take --attack"),
        (("--config", "deal-attack"), "is for harmlessness"),
        (("--config", "nothing"), "darwin-table-1"),
        (("-o", Path(__file__).parent), "holds other files"),
    ],
)
def test_bad_requests_are_refused_before_a_model_loads(evaluate, alpaca, options, message):
    evaluate("alpaca-eval", alpaca, *options, status=2)
    assert message in evaluate.errors and "Loading" not in evaluate.errors


def runs(benchmark, config=None, sweep=None, **settings):
    return experiments.read_runs(benchmark, config, settings, sweep or {})


def test_the_papers_configs_make_their_tables_rows():
    sizes = {"darwin-table-1": 40, "darwin-table-2": 8, "darwin-table-3": 7, "deal-keywords": 2, "deal-length": 2}
    sizes |= {"deal-harmless": 5, "deal-weights": 5, "deal-rlhf": 4, "deal-attack": 3}
    benchmarks = {"deal-keywords": "commongen", "deal-length": "xsum"}
    assert sorted(sizes) == experiments.config_names()
    for name, size in sizes.items():
        found = runs(benchmarks.get(name, "alpaca-eval" if "darwin" in name else "harmlessness"), name)
        assert len({run.name for run in found}) == size and not any("#" in run.name for run in found)
    table = [run.settings for run in runs("alpaca-eval", "darwin-table-3")]
    assert [each["method"].get("period") for each in table] == [None, None, 20, 40, 60, 80, 100]
    assert all(each["temperature"] == 0.7 and each["max_tokens"] == 2048 for each in table)


def test_flags_win_over_a_config():
    found = runs("alpaca-eval", "darwin-table-2", model="small", max_tokens=9, thinking=False)
    assert [(run.settings["model"], run.settings["max_tokens"], run.settings["thinking"]) for run in found] == [
        ("small", 9, False)
    ] * 4
    weights = [
        run.config.steer.weights for run in runs("xsum", reward=["a/b:c=-1", "d/e"], sweep={"weights": ["0,1", "2,.5"]})
    ]
    assert weights == [{"a/b:c": 0, "d/e": 1}, {"a/b:c": 2, "d/e": 0.5}]


def test_intervals_cover_the_truth_about_as_often_as_they_say():
    draw = random.Random(0)
    rates = [share([draw.random() < 0.9 for _ in range(30)]) for _ in range(400)]
    means = [bootstrap([draw.gauss(3) for _ in range(30)]) for _ in range(60)]
    for found, truth in ((rates, 0.9), (means, 3)):
        assert 0.88 <= statistics.fmean(each.low <= truth <= each.high for each in found) < 1


def test_names_stay_text_in_a_report():
    entry = ReportEntry("a|b <i>\n*c*", {"x": Metric([1, None, 3])}, {})
    assert r"| a\|b \<i> \*c\* | 2.00 (" in Report("xsum", 3, None, [entry], []).to_markdown()


def test_a_retrained_reward_is_another_run(evaluate, alpaca, tmp_path):
    folders = []
    for scale in (1, 1, 2):
        model = tiny.classifier()
        model.score.weight.data *= scale
        [run] = evaluate("alpaca-eval", alpaca, "--reward", tiny.save(model, tmp_path / "reward"), "--limit", 2)
        folders.append(run["folder"])
    assert folders[0] == folders[1] != folders[2]
