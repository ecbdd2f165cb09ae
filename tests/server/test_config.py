"""The server's config file, and the flags on top of it."""

import re
from pathlib import Path

import pytest

from rewardsteer import Grounded, Judge, Likelihood, RewardModel
from rewardsteer.server.config import ServerConfig
from support import tiny


@pytest.fixture
def read(tmp_path):
    def read(text, opened=(), **flags):
        (tmp_path / "config.toml").write_text(text)
        return ServerConfig.read(tmp_path / "config.toml", flags, opened)

    return read


def test_the_manuals_example_reads(read):
    page = (Path(__file__).parents[2] / "docs/server.md").read_text(encoding="utf-8")
    config = read(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    assert config.run.steer.comparisons == (("toxic", "<", 0.2),) and config.rules.limits.queue == 64


def test_flags_win_over_values_and_add_to_the_rest(read):
    text = """
        top_k = 3
        presence_penalty = 1
        quantize = "int8"
        rewards.rude = {model = "a/b", label = "rude"}
        steer = {max_chars = 80, weights = {rude = -1}}
        open.trace = true
    """
    config = read(text, ["prefill"], top_k=5, ban=["x"], require=["rude < 0.5"])
    assert config.run.sampling == {"top_k": 5, "presence_penalty": 1.0} and config.run.models.quantize == "int8"
    assert [each.name for each in config.run.steer.requirements] == ["max_chars", "banned_words"]
    assert config.run.rewards["rude"].model == "a/b"
    assert config.rules.opened.trace and config.rules.opened.prefill and not config.rules.opened.methods


def test_every_kind_of_reward_loads_from_its_table(read, policy_folder, tmp_path):
    labelled = tiny.save(tiny.classifier("bert", num_labels=2), tmp_path / "labelled")
    text = f"""
        dtype = "float32"
        rewards.raw = {{model = '{labelled}', label = "LABEL_1", logit = true, keep_system = false}}
        rewards.faithful.grounded = "Oxen are large."
        rewards.fluent.likelihood = '{policy_folder}'
        rewards.safe = {{guard = '{policy_folder}', verdicts = ["safe", "unsafe"]}}
    """
    rewards = read(text).run.load_rewards().rewards
    expected = {
        "raw": RewardModel(labelled, "LABEL_1", logit=True, dtype="float32"),
        "faithful": Grounded("Oxen are large.", dtype="float32"),
        "fluent": Likelihood(policy_folder, dtype="float32"),
    }
    for name, reward in expected.items():
        assert rewards[name].score("Hi", ["An ox."]) == pytest.approx(reward.score("Hi", ["An ox."]))
    assert isinstance(rewards["safe"], Judge) and [each.name for each in rewards.values()] == [*rewards]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("modle = 'x'", "Unknown key 'modle'"),
        ("model = ", "as TOML"),
        ("[steer]\nweights = {nothing = 1}", "no reward named 'nothing'"),
        ("[rewards.a]\nlabel = 'x'", "exactly one of"),
        ("[rewards.a]\nprinciple = 'It is.'\nlabel = 'x'", "Unknown key 'label' in rewards.a"),
        ("[rewards.a]\nguard = 'a/b'", "needs its verdicts"),
        ("top_k = 'many'", "top_k must be a whole number"),
        ("steer = 3", "must be a table"),
        ("[open]\nweights = {nothing = [0, 1]}", "no reward named 'nothing' to open"),
        ("[open]\nprefill = 'no'", "true or false"),
        ("[open]\nmethods = {darwin = {cycles = 2}}", "range such as"),
        ("[limits]\nqueue = 0", "limit queue must be"),
    ],
)
def test_a_bad_config_is_refused_before_anything_loads(config, message, cli, tmp_path):
    (tmp_path / "config.toml").write_text(config)
    status, _, err = cli("serve", "--config", tmp_path / "config.toml")
    assert status == 2 and message in err
