"""`rewardsteer doctor` passes on a sound machine, and fails on each kind of fault."""

import subprocess
import sys

import pytest
import torch

from rewardsteer.doctor import attention, examination, examine, runners, sampling, timing
from rewardsteer.engine import sampler
from rewardsteer.engine.eager import attention as eager_attention
from rewardsteer.engine.eager.runner import EagerRunner
from rewardsteer.engine.model import UnsupportedError
from rewardsteer.errors import ModelError

CPU = torch.device("cpu")

# It sees only what installing torch, transformers and Triton brings, and reaches no network.
BARE_DOCTOR = """
import re, runpy, socket, sys
from importlib.metadata import packages_distributions, requires

def normal(name):
    return re.match(r"[\\w.-]+", name)[0].lower().replace("_", "-")

providers = {module: {normal(name) for name in names} for module, names in packages_distributions().items()}
installed, kept, wanted = set().union(*providers.values()), {"rewardsteer"}, ["torch", "transformers", "triton"]
while wanted:
    if (name := normal(wanted.pop())) in installed - kept - {"pydantic"}:
        kept.add(name)
        wanted += [need for need in requires(name) or () if "extra ==" not in need]
for module, names in providers.items():
    if not names & kept and module not in sys.modules:
        sys.modules[module] = None
assert sys.modules["psutil"] is sys.modules["pydantic"] is None
socket.socket.connect = None

from rewardsteer.doctor import timing
timing.SHAPES["SmolLM2-135M"] = (8192, 64, 64, 1, 2, 1)
sys.argv = ["rewardsteer", "doctor"]
runpy.run_module("rewardsteer", run_name="__main__")
"""


def test_it_passes_with_only_torch_transformers_and_triton():
    done = subprocess.run([sys.executable, "-c", BARE_DOCTOR], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in ("torch " + torch.__version__, "steps in float16", "sampler", "two models", "160 wide"):
        assert expected in done.stdout


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(examination, "_dtypes", lambda _: [torch.float32])
    monkeypatch.setitem(timing.SHAPES, "SmolLM2-135M", (8192, 64, 64, 1, 2, 1))
    monkeypatch.setattr(runners, "SHAPES", [(1, 1), (3, 4)])


def test_a_fallback_fails_the_command(quick, cli, monkeypatch):
    monkeypatch.setattr("rewardsteer.engine.cpu.fusing.fuse", lambda _: 1 / 0)
    status, out, _ = cli("doctor", "--device", "cpu")
    assert status == 1 and "FAILED  steps in float32: This model runs on a slower path" in out
    assert "ok      attention in float32" in out and "ok      sampler" in out


def test_an_error_is_a_finding_and_the_other_checks_go_on(quick, monkeypatch):
    monkeypatch.setattr(examination, "check_sampler", lambda _: 1 / 0)
    findings = list(examine("cpu"))
    assert [finding.subject for finding in findings if not finding.passed] == ["sampler"] != [findings[-1].subject]


def test_wrong_attention_is_caught(monkeypatch):
    attend = eager_attention._attend
    monkeypatch.setattr(eager_attention, "_attend", lambda *given: attend(*given[:-1], None))
    with pytest.raises(ModelError, match="plain torch is off by"):
        attention.check_attention(CPU, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_steps_that_lose_part_of_a_long_context_are_caught(dtype, monkeypatch):
    def forgetful(runs, writes):
        return eager_attention.GatherAttention(
            [run._replace(path=run.path[-max(run.size, 256) :]) for run in runs], writes
        )

    def runner(model, _):
        return EagerRunner(runners.PooledModel(runners.private_copy(model), None), forgetful)

    monkeypatch.setattr(runners, "proven_runner", runner)
    with pytest.raises(UnsupportedError, match="differs from plain torch's"):
        runners.check_steps(CPU, dtype)


def test_a_wrong_ranking_is_caught(monkeypatch):
    monkeypatch.setattr(sampler, "likeliest", lambda logits, k: logits.topk(k).indices.flip(1))
    with pytest.raises(ModelError, match="differ from a plain sort's"):
        sampling.check_sampler(CPU)
