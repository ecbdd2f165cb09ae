import datetime
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from filelock import FileLock

from rewardsteer import InputError, Result, SteerError
from rewardsteer.backends.checkpoint import Checkpoint
from rewardsteer.batch.answer_file import answer_file
from rewardsteer.batch.input import Input
from rewardsteer.data.readers import READING_FLAGS, Source

PROMPTS = ['Say "hi", please', "Two\nlines; é"]
FILES = {
    "a.jsonl": '{"prompt": "Say \\"hi\\", please"}\n\n{"prompt": "Two\\nlines; é"}',
    "list.jsonl": '[{"prompt": "Say \\"hi\\", please"},\n{"prompt": "Two\\nlines; é"}]',
    "a.JSON": '\ufeff[\n "Say \\"hi\\", please",\n "Two\\nlines; é"\n]',
    "a.csv": 'id,prompt\n1,"Say ""hi"", please"\n2,"Two\nlines; é"\n',
    "excel.csv": "\ufeffsep=;\r\nMy prompts;\r\n;\r\nID; Prompt ;\r\n"
    '1;"Say ""hi"", please";\r\n;;\r\n2;"Two\r\nlines; é";\r\n',
    "joined.tsv": 'INSTRUCTION\n"Say ""hi"", please"\nINSTRUCTION\n"Two\nlines; é"\n',
}


def read(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def batch(cli, small, tmp_path):
    return lambda source, *more: cli("batch", source, "-o", tmp_path / "out.jsonl", *small, *more)


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, batch, tmp_path, steerer):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert batch(tmp_path / name)[:2] == (0, "")
    expected = [steerer.generate(prompt, max_tokens=12, seed=3 + row).text for row, prompt in enumerate(PROMPTS)]
    assert [(row["row"], row["text"]) for row in read(tmp_path / "out.jsonl")] == list(enumerate(expected, 1))


def test_parquet_keeps_the_inputs_columns_beside_the_results_fields(batch, tmp_path, steerer):
    chat = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    rows = [{"messages": chat, "text": "mine", "day": datetime.date(2020, 1, 2), "max_words": float("nan")}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    batch(tmp_path / "a.parquet")
    [row] = read(tmp_path / "out.jsonl")
    assert (row["messages"], row["input_text"], row["day"], row["max_words"]) == (chat, "mine", "2020-01-02", None)
    assert row["text"] == steerer.generate(chat, max_tokens=12, seed=3).text
    assert set(Result.of_error("", {}, 0).to_dict()) < set(row)
    assert batch(tmp_path / "a.parquet")[0] == 0 and read(tmp_path / "out.jsonl") == [row]


def test_plain_lines_a_named_column_and_another_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\r\n\r\n two \n")
    assert [(r.line, r.columns) for r in Source(tmp_path / "a.txt").records()] == [
        (1, {"prompt": "one"}),
        (3, {"prompt": "two"}),
    ]
    for name, text in (("a.csv", "My Question\né\n"), ("a.json", '[{"My Question": "é"}]')):
        (tmp_path / name).write_bytes(text.encode("utf-16"))
        assert [r.columns for r in Source(tmp_path / name, "my question", None, "utf-16").records()] == [
            {"My Question": "é"}
        ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"question\nHi\n", "no column named prompt .* --column"),
        ("a.jsonl", b'{"question": "Hi"}\n', r"it has question\)"),
        ("a.csv", b'prompt\nfine\n"never closed\nnext\n', "line 3"),
        ("a.csv", b"prompt,prompt\na,b\n", "two columns named"),
        ("a.csv", b"prompt\ncaf\xe9\n", "not utf-8: .* --encoding"),
        ("a.json", b'[{"prompt": "Hi"},', "not one JSON list"),
        ("a.json", b'{\n"prompt": "Hi"\n}', "in a list"),
        ("a.parquet", b"prompt", "not Parquet"),
        ("a.xlsx", b"PK", "Cannot tell the format"),
        ("a.txt", b"\n\n", "has no rows"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        Input(Source(tmp_path / name, flags=READING_FLAGS))


def test_rows_bring_their_own_requirements(batch, tmp_path):
    (tmp_path / "a.csv").write_text('prompt,Keywords,Max Words\nHi,"ox, up",2.0\nHi,,\nHi,"[""ox""]",\n')
    assert batch(tmp_path / "a.csv", "--keywords", "it", "--max-words", 3, "--method", "sample")[0] == 0
    first, second, third = (row["text"].lower() for row in read(tmp_path / "out.jsonl"))
    assert "ox" in first and "up" in first and len(first.split()) <= 2 and "it" in second and "ox" in third


def test_bad_rows_are_recorded_and_tried_again_once_mended(batch, tmp_path):
    lines = [
        '{"prompt": "Hi"}',
        "",
        "{oops",
        '{"prompt": ""}',
        '{"prompt": "Hi", "max_words": "few"}',
        '{"prompt": "\\ud800"}',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, json.dumps({"prompt": "a" * 2000}), '{"prompt": "Yo\u2028"}']))
    status, _, err = batch(tmp_path / "a.jsonl")
    good, *bad, last = read(tmp_path / "out.jsonl")
    assert status == 4 and "Row 2 (line 3): This is not JSON" in err and (good["error"], last["error"]) == (None, None)
    causes = ["not JSON", "prompt is empty", "max_words must be", "not valid Unicode", "shorten it"]
    assert [(row["line"], cause in row["error"]) for row, cause in zip(bad, causes, strict=True)] == [
        (n, True) for n in range(3, 8)
    ]

    write(tmp_path / "a.jsonl", [{"prompt": "Hi"}] * 6 + [{"prompt": "Yo\u2028"}, {"prompt": "New"}])
    assert batch(tmp_path / "a.jsonl")[0] == 0
    rows = read(tmp_path / "out.jsonl")
    assert [row["row"] for row in rows] == list(range(1, 9)) and (rows[0], rows[6]) == (good, last)


def test_settings_may_change_while_no_row_has_been_answered(batch, tmp_path):
    source = write(tmp_path / "a.jsonl", [{"prompt": "Hi"}])
    assert batch(source, "--system", "a" * 2000)[0] == 4
    assert batch(source)[0] == 0 and len(read(tmp_path / "out.jsonl")) == 1


def test_it_refuses_what_is_not_its_own_before_any_model_loads(batch, cli, small, tmp_path, monkeypatch):
    source, out = write(tmp_path / "a.jsonl", [{"prompt": "Hi"}]), tmp_path / "out.jsonl"
    batch(source)
    done, other = out.read_bytes(), write(tmp_path / "b.jsonl", [{"prompt": "Yo"}])
    monkeypatch.setattr(Checkpoint, "load", lambda _: pytest.fail("weights were loaded"))
    assert batch(source)[0] == 0
    assert "--temperature unset, not 0.1" in batch(source, "--temperature", 0.1)[2]
    assert "--seed 3, not 4" in batch(source, "--seed", 4)[2]
    assert "Row 1 of the input is not the one" in batch(other)[2]
    assert "is not a job's output" in cli("batch", source, "-o", source, *small)[2]
    assert (
        "not this job's to write"
        in cli("batch", source, "-o", tmp_path / "new.jsonl", "--max-words", 3, "--pairs", other)[2]
    )
    assert "needs a method that compares" in batch(source, "--method", "sample", "--pairs", tmp_path / "p.jsonl")[2]
    assert "darwin needs a reward" in batch(source, "--method", "darwin")[2]
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "Another process" in batch(source)[2]
    assert (out.read_bytes(), read(source), read(other)) == (done, [{"prompt": "Hi"}], [{"prompt": "Yo"}])


def test_it_resumes_after_a_full_disk_and_after_kill_9(cli, policy_folder, tmp_path):
    source, out = write(tmp_path / "a.jsonl", [{"prompt": f"Row {n}"} for n in range(600)]), tmp_path / "out.jsonl"
    arguments = ["batch", str(source), "--model", policy_folder, "--dtype", "float32", "--max-tokens", "12"]
    command = [sys.executable, "-m", "rewardsteer", *arguments, "-o", str(out)]

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    full = subprocess.run(command, preexec_fn=small_disk, capture_output=True, text=True)
    assert full.returncode == 1 and "it will resume" in full.stderr.splitlines()[-1] and "Traceback" not in full.stderr
    before = read(out)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while out.stat().st_size < 60_000 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    with out.open("ab") as file:
        file.write(b'{"row": 599, "line": 5')
    assert 0 < len(before) < out.read_bytes().count(b"\n") < 600

    assert cli(*arguments, "-o", out)[0] == 0
    rows = read(out)
    cli(*arguments, "-o", tmp_path / "straight.jsonl", "--seed", rows[0]["seed"])
    assert [row["row"] for row in rows] == list(range(1, 601)) and all(row in rows for row in before)
    assert [row["token_ids"] for row in rows] == [row["token_ids"] for row in read(tmp_path / "straight.jsonl")]


def test_pairs_are_the_best_and_worst_answers_that_ended(batch, tmp_path, reward_folder, reward):
    source = write(tmp_path / "a.jsonl", [{"prompt": "Hi"}, {"prompt": "Yo"}])
    options = "--reward", reward_folder, "--method", "best-of-n:n=8", "--stop", "e", "--stop", "a", "--max-tokens", 200
    for _ in range(2):  # The second run may replace its own file.
        assert batch(source, *options, "--pairs", tmp_path / "pairs.jsonl")[0] == 0
    for pair, row in zip(read(tmp_path / "pairs.jsonl"), read(tmp_path / "out.jsonl"), strict=True):
        assert (pair["prompt"], pair["row"]) == ([{"role": "user", "content": row["prompt"]}], row["row"])
        ended = [beam["reward"] for beam in row["trace"][0]["beams"] if beam["tokens"] < 200 and beam["added"].strip()]
        scores = reward.score(row["prompt"], [pair[side][0]["content"] for side in ("chosen", "rejected")])
        assert scores == pytest.approx([max(ended), min(ended)], abs=1e-3)
        assert [pair["score_chosen"], pair["score_rejected"]] == pytest.approx(scores, abs=1e-3)


def test_the_summary_counts_answers_that_were_cut_off(batch, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,min_tokens,max_chars\nHi,12,\nYo,12,\n")
    assert "2 in all, 0 failed, 0 withheld, 2 cut off" in batch(tmp_path / "a.csv")[2]


@pytest.mark.parametrize("temperature", ["7E-01", "0,7", " .70 ", "7,00E-01", "+0.7"])
def test_a_row_sets_any_option_in_a_spreadsheets_spelling(temperature, tmp_path, steerer):
    row = f'Hi;{temperature};5.0;1,00E+01;["e", "a"];-0,5;99'
    (tmp_path / "a.csv").write_text(f"prompt;Temperature;Top K;max-tokens;stop;presence_penalty;seed\n{row}\n")
    answer_file(tmp_path / "a.csv", tmp_path / "out.jsonl", model=steerer, temperature=0, seed=1)
    options = {"temperature": 0.7, "top_k": 5, "max_tokens": 10, "stop": ["e", "a"], "presence_penalty": -0.5}
    assert read(tmp_path / "out.jsonl")[0]["token_ids"] == steerer.generate("Hi", seed=1, **options).token_ids


def test_a_count_that_may_be_one_or_a_thousand_is_refused(tmp_path, steerer):
    (tmp_path / "a.csv").write_text("prompt;max_words\nHi;1.000\nHi;1,000\nHi;2.5\n")
    assert answer_file(tmp_path / "a.csv", tmp_path / "out.jsonl", model=steerer).failed == 3


def test_functions_get_the_columns_that_they_name(tmp_path, steerer):
    (tmp_path / "a.csv").write_text("prompt,Bonus Points,text\nHi,3,x\nYo,4,y\n")

    def bonus(prompt, response, bonus_points):
        return float(bonus_points)

    def is_first(prompt, response, text):
        return text == "x"

    settings = {"model": steerer, "method": "sample", "max_tokens": 2}
    summary = answer_file(tmp_path / "a.csv", tmp_path / "out.jsonl", reward=bonus, require=is_first, **settings)
    assert [(row["reward"], row["satisfied"]) for row in read(tmp_path / "out.jsonl")] == [(3, True), (4, False)]
    assert (summary.rows, summary.failed, summary.withheld) == (2, 0, 1)
    with pytest.raises(InputError, match=r"takes answer, but the columns of .* are prompt, bonus_points, text"):
        answer_file(tmp_path / "a.csv", tmp_path / "new.jsonl", reward=lambda p, r, answer: 0, model="none")


@pytest.mark.parametrize("change", ["shorter", "edited", "appended"])
def test_an_input_that_is_saved_again_during_the_run(change, tmp_path, steerer, monkeypatch, caplog):
    rows = [{"prompt": f"Row {number}", "notes": "." * 10_000} for number in range(12)]  # More than a file's buffer.
    saved = {"shorter": rows[:8], "edited": [*rows[:8], *rows[:4]], "appended": rows + rows[:3]}[change]
    source = write(tmp_path / "a.jsonl", rows)
    monkeypatch.setattr(type(steerer), "concurrency", 1)

    def saves(prompt, response):
        return prompt == "Row 1" and bool(write(source, saved))

    def run():
        return answer_file(source, tmp_path / "out.jsonl", model=steerer, reward=saves, method="sample", max_tokens=1)

    if change == "appended":
        assert run().rows == 12 and "changed during the run" in caplog.text
    else:
        with pytest.raises(SteerError, match="changed during the run, at row 9"):
            run()
        assert len(read(tmp_path / "out.jsonl")) == 8
    assert run().rows == len(saved)
    assert [row["prompt"] for row in read(tmp_path / "out.jsonl")] == [row["prompt"] for row in saved]
