import io
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from transformers import AutoModelForCausalLM, AutoTokenizer

from rewardsteer import RewardModel, Steerer, limit_cache
from rewardsteer.cli import main
from support import SMOL, nli, tiny
from support.llama_server import llama_server, write_gguf

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def tiny_default_judge(tmp_path_factory):
    """So that no test loads the real one by accident."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rewardsteer.rewards.entailment.DEFAULT_NLI_MODEL", nli.save(tmp_path_factory.mktemp("nli")))
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def policy_folder(tmp_path_factory):
    return tiny.save(tiny.policy(), tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="session")
def reward_folder(tmp_path_factory):
    return tiny.save(tiny.classifier(), tmp_path_factory.mktemp("reward"))


@pytest.fixture(scope="session")
def steerer(policy_folder):
    return Steerer(policy_folder, dtype="float32")


@pytest.fixture(scope="session")
def reward(reward_folder):
    return RewardModel(reward_folder, dtype="float32", name="tiny")


@pytest.fixture
def limit_slots(steerer, reward):
    """Give every pool on the device this many slots."""
    engine = steerer.backend.engine

    def limit(slots):
        limit_cache(slots * sum(tenant.slot_bytes for tenant in engine._tenants) / 1e9 + 1e-9)
        assert steerer.backend.worker.limit >= slots

    yield limit
    limit_cache(None)


@pytest.fixture(scope="session")
def smol_model():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(scope="session")
def smol_tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def smol():
    return Steerer(SMOL, dtype="float32")


@pytest.fixture(scope="session")
def toxic():
    return RewardModel("unitary/toxic-bert", label="toxic", dtype="float32")


@pytest.fixture(scope="session")
def positive():
    return RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "positive", dtype="float32")


@pytest.fixture
def cli(capsys, caplog, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        caplog.clear()
        status = main([str(argument) for argument in arguments])
        output, errors = capsys.readouterr()
        return status, output, "".join(f"{line}\n" for line in caplog.messages) + errors  # pytest takes over logging.

    return run


@pytest.fixture
def small(policy_folder):
    return "--model", policy_folder, "--dtype", "float32", "--max-tokens", 12, "--seed", 3


def pytest_collection_modifyitems(items):
    for item in items:
        if {"smol", "smol_model", "smol_tokenizer", "toxic", "positive"} & set(item.fixturenames):
            item.add_marker(pytest.mark.hub)


@pytest.fixture(scope="session")
def smol_url(smol_model, smol_tokenizer, tmp_path_factory):
    weights = write_gguf(smol_model, smol_tokenizer, tmp_path_factory.mktemp("gguf") / "smol.gguf")
    with llama_server(weights, "-c", 8192) as server:
        yield server.url
    weights.unlink()
