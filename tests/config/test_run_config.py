"""One configuration, from flags, TOML, rows and Python."""

import tomllib

import pytest

from rewardsteer import Function, InputError, MaxWords
from rewardsteer.cli import flags
from rewardsteer.cli.console import Parser
from rewardsteer.config.run_config import RunConfig
from rewardsteer.methods.default import default_method
from rewardsteer.request.options import OPTION_NAMES, Options


def from_flags(*words):
    flags.add_run_flags(parser := Parser())
    return RunConfig.parse(flags.given(parser.parse_args(words)))


def length(prompt, response):
    return len(response)


def test_the_typed_keywords_are_the_declared_options():
    assert set(Options.__annotations__) == set(OPTION_NAMES)


def test_flags_toml_and_text_give_the_settings_that_released_jobs_stored():
    stored = {"reward": ["a/b:c=-1"], "keywords": ["a,b"], "temperature": 0.0, "stop": ["x"], "thinking": False}
    words = ["--reward=a/b:c=-1", "--keywords=a,b", "--temperature=0", "--stop=x", "--no-thinking"]
    toml = 'reward = "a/b:c=-1"\nkeywords = "a,b"\ntemperature = 0\nstop = "x"\nthinking = false\nsoft = false'
    text = stored | {"temperature": "0", "thinking": "False", "ban": [], "seed": None}
    for config in (from_flags(*words), RunConfig.parse(tomllib.loads(toml)), RunConfig.parse(text)):
        assert ascii(sorted(config.given.items())) == ascii(sorted(stored.items()))
        assert RunConfig.parse(config.given).given == config.given
        assert config.check().name == default_method(True, True).name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modle": "x"}, "Unknown key 'modle'"),
        ({"model": 7}, "hub id or a folder"),
        ({"max_tokens": 2.5}, "max_tokens must be a whole number"),
        ({"max_tokens": True}, "max_tokens must be a whole number"),
        ({"temperature": 10**400}, "temperature must be a number"),
        ({"thinking": "1"}, "true or false"),
        ({"stop": [1]}, "Each of stop must be text"),
        ({"chat_template_kwargs": "[1]"}, "JSON object"),
        ({"min_tokens": 9, "max_tokens": 3}, "min_tokens must be"),
        ({"method": "darwin"}, "needs a reward"),
        ({"reward": "a/b:c"}, "needs its weight"),
        ({"principle": " "}, "none may be empty"),
        ({"keywords": "ox", "ban": "ox"}, "both required and banned"),
        ({"base_url": "http://localhost:1"}, "needs --model"),
    ],
)
def test_bad_settings_are_refused_without_a_prompt_or_a_model(settings, message):
    with pytest.raises(InputError, match=message):
        RunConfig.parse(settings).check()


def test_rows_may_bring_what_the_method_needs():
    assert RunConfig.parse({"method": "deal"}).check(more_requirements=True).name == "deal"


def test_python_may_give_what_it_has_loaded(steerer):
    reward = 2 * Function(length) + Function(lambda *_: 1, name="length")
    config = RunConfig.parse({"model": steerer, "reward": reward, "require": [MaxWords(3), Function(length) < 99]})
    options = config.load_rewards().options()
    assert config.models.find_policy()() is steerer
    assert options["reward"].terms == reward.terms
    assert [each.name for each in options["require"]] == ["max_words", "length < 99"]


def test_a_row_replaces_limits_and_options_and_adds_bans():
    defaults = from_flags("--max-words=5", "--ban=a", "--top-k=3", "--seed=1").load_rewards()
    options = defaults.row_options({"max_words": 9, "ban": "b, c", "top_k": "7", "seed": "a text", "other": 1})
    assert [each.name for each in options["require"]] == ["banned_words", "banned_words", "max_words"]
    assert (options["require"][-1].limit, options["top_k"], options["seed"]) == (9, 7, 1)
