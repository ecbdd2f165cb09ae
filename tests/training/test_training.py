import csv
import gzip
import json
import random
import resource
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardsteer import InputError, RewardModel, SteerError
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.estimates import share
from rewardsteer.data.readers import Source
from rewardsteer.rewards.formats import DIALOGUE
from rewardsteer.training.fitting import BaseCheckpoint, Fitting
from rewardsteer.training.folder import UNFINISHED
from rewardsteer.training.preferences import Preference, read_preferences, split
from rewardsteer.training.recipe import Recipe
from rewardsteer.training.report import TrainingReport
from rewardsteer.training.train import train_reward
from support import tiny

USER, GOOD, BAD = {"role": "user", "content": "Hi there"}, "[Good] day", "Go away"
HH = "\n\nHuman: Hi there\n\nAssistant: "


def said(text):
    return [{"role": "assistant", "content": text}]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    skipped = Counter()
    return read_preferences([Source(path, "chosen")], skipped), skipped


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": HH + GOOD, "rejected": HH + BAD},
        {"prompt": HH.rstrip(), "chosen": f" {GOOD}", "rejected": f" {BAD}"},
        {"Prompt": "Hi there", "Chosen": GOOD, "Rejected": BAD},
        {"chosen": f"Hi there {GOOD}", "rejected": f"Hi there {BAD}"},
        {"prompt": [USER], "chosen": said(GOOD), "rejected": said(BAD)},
        {"chosen": [USER, *said(GOOD)], "rejected": [USER, *said(BAD)]},
        {"prompt": "Hi there", "chosen": [USER, *said(GOOD)], "rejected": [USER, *said(BAD)]},
    ],
)
def test_every_layout_in_every_kind_of_file_gives_the_same_pair(row, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file, delimiter=";").writerows([["My pairs"], list(row), [], cells])
    (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    for path in (write(tmp_path / "a.jsonl", [row]), tmp_path / "a.csv", tmp_path / "a.JSONL.gz"):
        [(conversation, chosen, rejected, _)], _ = read(path)
        assert (conversation.prompt, chosen, rejected) == ([USER], GOOD, BAD)


def test_useless_pairs_are_counted_and_broken_ones_refused(tmp_path):
    good = {"chosen": HH + GOOD, "rejected": HH + BAD}
    rows = [
        good,
        {"pair": good},
        {"pair": None},
        good | {"rejected": HH + GOOD},
        good | {"rejected": "Human: No\n\nAssistant: x"},
    ]
    pairs, skipped = read(write(tmp_path / "a.jsonl", rows))
    assert len(pairs) == 2 and list(skipped.values()) == [1, 1, 1]
    for row in (
        {"chosen": "a"},
        {"chosen": "a", "rejected": "b"},
        {"prompt": "p", "chosen": 1, "rejected": 2},
        {"chosen": [USER], "rejected": []},
    ):
        with pytest.raises(InputError, match=r"b\.jsonl, line 2"):
            read(write(tmp_path / "b.jsonl", [good, row]))


@given(st.lists(st.sampled_from(["a", "A ", "b", "c", "d"]), min_size=1), st.floats(0.01, 0.9), st.integers(0, 9))
def test_no_prompt_is_on_both_sides_of_a_split(prompts, share, seed):
    pairs = [Preference(Conversation.parse(prompt), "x", "y", {}) for prompt in [*prompts, "z"]]
    sides = split(pairs, share, seed)
    first, second = ({each.conversation.instruction.strip().lower() for each in side} for side in sides)
    assert first and second and not first & second and sum(map(len, sides)) == len(pairs)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    draw = random.Random(0)
    rows = [
        {"prompt": f"Ask {n}", "chosen": "a" * draw.randint(1, 9) + "!", "rejected": "b" * draw.randint(1, 9) + "!"}
        for n in range(80)
    ]
    return write(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)


@pytest.mark.parametrize(
    ("base", "options", "form"),
    [
        ("llama", (), "chat"),
        ("llama", ("--lora", "--reward-format", "Q {prompt} A {response}"), "Q {prompt} A {response}"),
        ("opt", (), DIALOGUE),
    ],
)
def test_a_trained_folder_is_a_reward_in_its_own_format(cli, pairs, tmp_path, base, options, form):
    start = tiny.save(tiny.policy(base), tmp_path / "base", tiny.CHATML if base == "llama" else None)
    settings = ("--base", start, "--learning-rate", 3e-3, "--epochs", 4, "--dtype", "float32", "--held-out-share", 0.25)
    status, out, errors = cli(
        "train-reward",
        pairs,
        "-o",
        tmp_path / "out",
        *settings,
        *options,
        "--json",
        "--save-held-out",
        tmp_path / "held.jsonl",
    )
    assert status == 0, errors
    report = json.loads(out)
    assert report == json.loads((tmp_path / "out/training.json").read_text()) and report["pairs"] == 60
    assert report["accuracy"]["value"] > 0.9 > report["accuracy_of_shorter"]["value"]
    assert report["beats_baseline"] and "Use it with --reward" in errors
    assert len(read(tmp_path / "held.jsonl")[0]) == report["accuracy"]["size"] == 20
    reward = RewardModel(tmp_path / "out", dtype="float32")
    good, bad = reward.score("Ask", ["aaaa!", "bbbb!"])
    assert reward.format.name == form and good > bad
    encoded = Fitting(BaseCheckpoint(start), Recipe(form)).encode(
        [Preference(Conversation.parse("Ask"), "a", "b", {})], Counter()
    )
    assert tuple(encoded[0]["chosen_ids"]) == reward.format.encode(Conversation.parse("Ask"), "a").tokens


def test_bad_requests_are_refused_before_anything_is_written(cli, pairs, tmp_path, policy_folder):
    for options, message in [
        (("-o", pairs.parent), "not an empty folder"),
        (("--save-held-out", pairs), "new file"),
        (("--held-out", pairs), "none to train on"),
        (("--epochs", 0), "--epochs"),
        (("--reward-format", "pair"), "one text"),
    ]:
        status, _, errors = cli("train-reward", pairs, "-o", tmp_path / "out", "--base", policy_folder, *options)
        assert status == 2 and message in errors and not (tmp_path / "out").exists()


def test_a_full_disk_or_a_kill_while_saving_does_not_block_the_next_run(pairs, tmp_path, policy_folder, monkeypatch):
    out = tmp_path / "out"

    def train():
        return train_reward(pairs, out, base=policy_folder, epochs=0.1, save_held_out=tmp_path / "held.jsonl")

    with monkeypatch.context() as patch, pytest.raises(SteerError, match="make room"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        train()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = Fitting._save

    def save_on_a_small_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    with monkeypatch.context() as patch, pytest.raises(SteerError, match=r"Cannot write .*too large.*again"):
        patch.setattr(Fitting, "_save", save_on_a_small_disk)
        train()
    assert [path.name for path in out.iterdir()] == [UNFINISHED]
    (out / UNFINISHED / "model").mkdir()  # A kill leaves its files behind.
    (out / UNFINISHED / "model/half.safetensors").write_text("half")
    assert train().pairs == 72 and RewardModel(out).score("Ask", ["a"])
    assert not (out / UNFINISHED).exists() and not (out / "half.safetensors").exists()


@pytest.mark.parametrize(
    ("right", "shorter", "verdict"),
    [
        (70, 55, "It beats the baseline"),
        (60, 55, "not shown to beat always preferring the shorter"),
        (55, 55, "does not beat always preferring the shorter"),
        (70, 20, "does not beat always preferring the longer"),
    ],
)
def test_the_verdict_advises_only_a_model_that_beats_the_baseline(right, shorter, verdict):
    shares = (share([1] * count + [0] * (100 - count)) for count in (right, shorter, 100 - shorter))
    report = TrainingReport("out", {}, 1, {}, *shares)
    assert verdict in report.verdict and ("--reward" in report.verdict) == report.beats_baseline == ("It" in verdict)


@pytest.mark.parametrize(("name", "content"), [("a.csv", b"good,bad\na,b\n"), ("a.dat", b"{}"), ("a.jsonl", b"{}")])
def test_errors_advise_no_flag_that_the_command_lacks(name, content, cli, tmp_path):
    (tmp_path / name).write_bytes(content)
    status, _, errors = cli("train-reward", tmp_path / name, "-o", tmp_path / "out")
    assert status == 2 and name in errors and "--" not in errors
