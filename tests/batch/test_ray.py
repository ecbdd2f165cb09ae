"""A local cluster with two workers."""

import json
import os
import subprocess
import sys

import pytest

from rewardsteer.batch.cluster import share_out
from rewardsteer.errors import InputError

ROWS = 17
# Once doomed, any worker that reaches prompt 9 kills itself.
REWARD = """
import os, pathlib, signal
def length(prompt, response):
    here = pathlib.Path(__file__).parent
    (here / f"pid-{os.getpid()}").touch()
    if prompt == "Prompt 9" and (here / "doom").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return len(response)
"""
PIPELINE = """
import json, sys, ray
from rewardsteer import Steerer
from rewardsteer import SteererStage
ray.init(num_cpus=2, include_dashboard=False)
folder = sys.argv[1]
load = lambda: (Steerer(folder, dtype="float32"), {"max_tokens": 8, "seed": 1})
rows = [{"ask": prompt, "text": "mine"} for prompt in ("One", "", "Three")]
stage = {"fn_constructor_args": (load, "ask"), "batch_size": 2, "compute": ray.data.ActorPoolStrategy(size=1)}
found = ray.data.from_items(rows).map_batches(SteererStage, **stage).take_all()
print(json.dumps({row["ask"]: [row["text"], row["input_text"], row["finish_reason"]] for row in found}))
"""


def python(*arguments, folder=None):
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)


def read(path):
    return [row | {"stats": None} for row in map(json.loads, path.read_bytes().splitlines())]


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="two workers need two cores")
def test_two_workers_resume_a_job_and_lose_only_the_row_that_kills_them(cli, small, tmp_path, monkeypatch):
    prompts = [f"Prompt {number}\n" for number in range(ROWS)]
    (tmp_path / "doomed.py").write_text(REWARD)
    monkeypatch.chdir(tmp_path)
    job = ("batch", "in.txt", *small, "--method", "replacement:period=4", "--reward", "doomed:length")
    for count, output in ((5, "ray.jsonl"), (ROWS, "one.jsonl")):
        (tmp_path / "in.txt").write_text("".join(prompts[:count]))
        assert cli(*job, "-o", output)[0] == 0
    (tmp_path / "doom").touch()
    done = python(
        "-m", "rewardsteer", *job, "-o", "ray.jsonl", "--ray", "--workers", 2, "--device", "cpu", folder=tmp_path
    )
    assert (done.returncode, done.stdout) == (4, ""), done.stderr
    assert "Row 10 (line 10): The worker died" in done.stderr and "1 failed" in done.stderr
    (tmp_path / "doom").unlink()
    assert cli(*job, "-o", "ray.jsonl")[0] == 0
    assert read(tmp_path / "ray.jsonl") == read(tmp_path / "one.jsonl")


def test_the_stage_fits_a_users_pipeline(policy_folder, steerer):
    done = python("-c", PIPELINE, policy_folder)
    found = json.loads(done.stdout.splitlines()[-1])
    assert found.pop("") == ["", "mine", "error"]
    for prompt, (text, own, _) in found.items():
        assert (text, own) == (steerer.generate(prompt, max_tokens=8, seed=1).text, "mine")


def test_workers_are_shared_out():
    nodes = [{"CPU": 16, "GPU": 4}, {"CPU": 8}, {}]
    assert share_out(nodes, None, on_cpu=False) == (4, {"num_gpus": 1})
    assert share_out(nodes, None, on_cpu=True) == (2, {"num_cpus": 8})
    assert share_out(nodes, 5, on_cpu=True) == (5, {"num_cpus": 4})
    with pytest.raises(InputError, match="room for 4 workers"):
        share_out(nodes, 5, on_cpu=False)
