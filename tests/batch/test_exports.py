import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardsteer import InputError
from rewardsteer.batch.answer_file import answer_file
from rewardsteer.batch.exports import Exports
from support import scripted

CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def row_of(*candidates):
    listed = [dict(zip(("text", "reward", "satisfied", "finish_reason"), each, strict=True)) for each in candidates]
    return {"row": 7, "full_prompt": "Ask", "candidates": listed, **listed[0]}


def pairs_of(row, **options):
    return [(pair["chosen"], pair["rejected"], pair["score_margin"]) for pair in Exports("p", **options).pairs_of(row)]


def test_pairs_run_from_the_outside_in():
    row = row_of(*((text, reward, True, "stop") for text, reward in zip("abcde", (9, 5, 4.5, 4, 1), strict=True)))
    assert pairs_of(row) == [("a", "e", 8)]
    assert pairs_of(row, pairs_per_prompt=5) == [("a", "e", 8), ("b", "d", 1)]
    assert pairs_of(row, pairs_per_prompt=5, min_margin=1.5) == [("a", "e", 8)]


def test_an_answer_that_misses_a_requirement_is_rejected_whatever_its_reward():
    assert pairs_of(row_of(("a", 1, True, "stop"), ("b", 3, False, "stop")), min_margin=5) == [("a", "b", -2)]
    assert pairs_of(row_of(("a", None, True, "stop"), ("b", None, False, "stop"))) == [("a", "b", None)]


CANDIDATES = st.lists(
    st.tuples(st.sampled_from(" abcdef"), st.integers(0, 3), st.booleans(), st.sampled_from(["stop", "length"])),
    min_size=1,
    unique_by=lambda each: each[0],
)


@given(CANDIDATES, st.integers(1, 5))
def test_pairs_are_of_complete_answers_each_used_once_and_never_reject_the_rows_own(candidates, count):
    complete = {text: (met, reward) for text, reward, met, ending in candidates if ending == "stop" and text.strip()}
    pairs = pairs_of(row_of(*candidates), pairs_per_prompt=count)
    texts = [text for pair in pairs for text in pair[:2]]
    assert len(texts) == len(set(texts)) <= 2 * count
    for chosen, rejected, _ in pairs:
        assert complete[chosen][0] and complete[chosen] > complete[rejected] and rejected != candidates[0][0]


@pytest.fixture
def job(tmp_path):
    """Its answers are runs of one to five letters, and a row that says Long never ends."""
    lengths = iter(range(10**6))

    def script(instruction, answer, _):
        return "." * 99 if instruction == "Long" else "a" * (1 + next(lengths) % 5) + scripted.END

    (tmp_path / "in.txt").write_text("Hi\nLong\n")
    settings = {"model": scripted.steerer(script), "system": "Be kind.", "max_tokens": 9}
    return lambda **more: answer_file(tmp_path / "in.txt", tmp_path / "out.jsonl", **settings | more)


def length(prompt, response):
    return len(response)


def is_short(prompt, response):
    return len(response) <= 3


def test_exports_change_without_a_new_search_and_trl_trains_on_them(job, tmp_path, policy_folder):
    pairs, sft = tmp_path / "pairs.jsonl", tmp_path / "sft.jsonl"
    summary = job(reward=length, pairs=pairs, sft=sft, min_reward=6)
    assert (summary.cut_off, summary.pairs, summary.examples) == (1, 1, 0)
    answers = (tmp_path / "out.jsonl").read_bytes()
    summary = job(reward=length, pairs=pairs, pairs_per_prompt=3, sft=sft, min_reward=5)
    assert (summary.pairs, summary.examples) == (2, 1) and (tmp_path / "out.jsonl").read_bytes() == answers
    best, worst = ([{"role": "assistant", "content": text}] for text in ("aaaaa", "a"))
    scores = {"score_chosen": 5, "score_rejected": 1, "score_margin": 4}
    assert read(pairs)[0] == {"prompt": CHAT, "chosen": best, "rejected": worst, "row": 1, **scores}
    assert read(sft) == [{"prompt": CHAT, "completion": best, "row": 1, "score": 5}]

    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(str(tmp_path / "tuned"), use_cpu=True, bf16=False, report_to="none")
    trainer = SFTTrainer(policy_folder, settings, train_dataset=Dataset.from_list(read(sft)))
    [labels] = trainer.data_collator([trainer.train_dataset[0]])["labels"]
    assert trainer.processing_class.decode(labels[labels >= 0]) == "aaaaa<|im_end|>\n"


def test_pairs_come_from_best_of_n_under_requirements_too_and_a_resumed_job_keeps_it(job, tmp_path):
    assert job(require=is_short, pairs=tmp_path / "pairs.jsonl").pairs == 1
    [pair] = read(tmp_path / "pairs.jsonl")
    assert len(pair["chosen"][0]["content"]) <= 3 < len(pair["rejected"][0]["content"])
    (tmp_path / "in.txt").write_text("Hi\nLong\nMore\n")
    job(require=is_short)
    assert {row["method"]["name"] for row in read(tmp_path / "out.jsonl")} == {"best-of-n"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_margin": 1}, "need --pairs"),
        ({"min_reward": 1}, "needs --sft"),
        ({"sft": "s", "min_reward": 1}, "needs a reward"),
        ({"pairs": "p"}, "needs a method that compares"),
        ({"pairs": "p", "sft": "p", "reward": length}, "not this job's to write"),
        ({"pairs": "p", "pairs_per_prompt": 0}, "from 1 to"),
    ],
)
def test_bad_exports_are_refused(job, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        job(**options)
    assert not (tmp_path / "out.jsonl").exists()
