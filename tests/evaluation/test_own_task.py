import json

import pytest

from rewardsteer import BestOfN, InputError, Sample
from rewardsteer.evaluation.evaluate import evaluate
from rewardsteer.evaluation.experiments import read_runs
from support import scripted
from support.mock_servers import ChatApi

MODULE = """
def correct(prompt, response, answer):
    return response == answer

def ended(prompt, response, finish_reason):
    return finish_reason == "stop"

def length(prompt, response):
    return 10 * len(response)
"""


@pytest.fixture(autouse=True)
def sums(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.csv").write_text("My sums\nQuestion;Answer\n1+1;2\n2+1;3\n2+2;4\n9+0;9\n")


def test_a_users_file_with_metrics_that_name_its_columns(cli, tmp_path):
    (tmp_path / "arithmetic.py").write_text(MODULE)
    metrics = [word for name in ("correct", "ended", "length") for word in ("--metric", f"arithmetic:{name}")]
    runs = ("--reward", "arithmetic:correct", "--method", "sample", "--method", "best-of-n:n=3")
    asked = []

    def guess(body):
        asked.append(body["messages"][0]["content"])
        return str(1 + asked.count(asked[-1]) % 4)  # 2 for the first run, and then 3, 4 and 1

    with ChatApi(guess) as server:
        command = (
            "eval",
            "sums.csv",
            "--column",
            "question",
            "--model",
            "m",
            "--base-url",
            server.url,
            *runs,
            *metrics,
        )
        status, out, errors = cli(*command, "--json")
        assert status == 0, errors
        calls = len(asked)
        assert cli(*command, "--json")[1] == out and len(asked) == calls
    first, best = ({name: each["value"] for name, each in run["metrics"].items()} for run in json.loads(out)["runs"])
    assert list(first.items())[:3] == [("correct % (steers)", 25), ("ended %", 100), ("length", 10)]
    assert best["correct % (steers)"] == 50 and "arithmetic:correct (steers)" not in best
    assert {path.suffix for path in tmp_path.glob("results/sums-csv.*")} == {".md", ".json", ".png"}


def test_from_python_with_objects():
    def correct(prompt, response, answer):
        return response == answer

    def is_short(prompt, response):
        return len(response) < 2

    model = scripted.says("2" + scripted.END)
    options = {"column": "question", "model": model, "method": [Sample(), BestOfN(2)], "require": is_short}
    report = evaluate("sums.csv", metric=[correct, is_short], limit=4, **options)
    assert [entry.name.partition(",")[0] for entry in report.entries] == ["sample", "best-of-n:n=2"]
    values = {name: estimate.value for name, estimate in report.entries[1].estimates.items()}
    assert (values["correct %"], values["is_short % (steers)"]) == (25, 100)


def test_a_function_is_known_by_its_code_and_by_what_it_uses():
    def contents(source, **settings):
        names = {"__name__": "notebook"}
        exec(f"from json import loads\n{source}", names)
        [run] = read_runs("sums.csv", None, {"reward": names["f"], **settings}, {})
        return tuple(run.contents)

    sources = [
        "f = lambda p, r: loads(r)",
        "f = lambda p, r: -loads(r)",
        *(f"N = {n}\ndef g(w): return len(w) > N\ndef f(p, r): return sum(g(w) for w in r)" for n in (1, 2)),
        *(f"f = (lambda n: lambda p, r: len(r) > n)({n})" for n in (1, 2)),
    ]
    found = [contents(source) for source in sources]
    assert len(set(found)) == len(sources) and found == [contents(source) for source in sources]
    loaded = scripted.says("a")  # Its weights may have changed.
    assert contents(sources[0], model=loaded) != contents(sources[0], model=loaded)


def test_an_edited_requirement_makes_another_run(tmp_path):
    found = []
    for limit in (5, 5, 6):
        (tmp_path / "brevity.py").write_text(f"def is_short(prompt, response): return len(response) < {limit}")
        found += [run.contents for run in read_runs("sums.csv", None, {"require": "brevity:is_short"}, {})]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("sum.csv", {}, "neither a file nor a benchmark"),
        ("sums.csv", {}, r"no column named prompt .* --column"),
        ("sums.csv", {"column": "question", "metric": "nowhere:f"}, "Cannot find the metric"),
        ("sums.csv", {"column": "question", "metric": lambda p, r, gold: 0}, "takes gold, .* question, answer"),
        ("sums.csv", {"column": "question", "reward": lambda p, r, gold: 0}, "takes gold"),
        ("sums.csv", {"column": "question", "hard": True}, "does not take --hard"),
        ("sums.csv", {"column": "question", "grader": "g"}, "needs no grader"),
        ("xsum", {"data": "sums.csv"}, "rename the right one.$"),
        ("xsum", {"data": "sums.csv", "column": "question"}, "are for your own file"),
    ],
)
def test_bad_requests_are_refused_before_any_answer(task, options, message):
    model = scripted.steerer(lambda *_: pytest.fail("it answered"))
    with pytest.raises(InputError, match=message):
        evaluate(task, model=model, **options)
