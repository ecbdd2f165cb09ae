"""One configuration, from flags, TOML, rows and Python."""

import string
import tomllib

import pytest

from rewardsteer import Function, InputError, MaxWords
from rewardsteer.cli import flags
from rewardsteer.cli.console import Parser
from rewardsteer.config.defaults import Defaults
from rewardsteer.config.requirement_kinds import REQUIREMENT_KINDS
from rewardsteer.config.run_config import RunConfig
from rewardsteer.methods.default import default_method
from rewardsteer.request.options import OPTION_NAMES, Options

EXAMPLES = {
    "keywords": "ox, cat",
    "ban": "ox",
    "exact_keywords": "Ox",
    "exact_ban": "Ox",
    "max_words": "2",
    "max_chars": "2",
    "max_sentences": "1",
    "regex": "[0-9]",
    "ban_pattern": "[0-9]",
    "choice": "Ox, Cat",
    "json_schema": '{"type": "object"}',
    "grammar": 'start: "1" | "2"',
}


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
        ({"json_schema": '{"type": "integer",}'}, "line 1 column"),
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


@pytest.mark.parametrize(("key", "value"), EXAMPLES.items())
def test_each_requirement_is_the_same_from_a_flag_toml_and_a_row(key, value):
    flag = from_flags(f"--{key.replace('_', '-')}={value}").steer.requirements
    toml = RunConfig.parse(tomllib.loads(f"{key} = '{value}'")).steer.requirements
    row = Defaults().row_options({key: value})["require"]
    texts = ["Ox", "an ox, and a cat", "It is. So it is.", "1", "{}"]
    verdicts = [requirement.score("Hi", texts) for [requirement] in (flag, toml, row)]
    assert verdicts[0] == verdicts[1] == verdicts[2] and min(verdicts[0]) < max(verdicts[0]) == 1


def test_every_kind_has_an_example():
    assert list(EXAMPLES) == list(REQUIREMENT_KINDS)


def test_a_label_may_hold_commas_when_there_are_several():
    assert from_flags("--choice=Yes, now", "--choice=No").steer.requirements[0].labels == ("Yes, now", "No")


def test_a_configuration_may_name_a_file_and_a_row_may_not(tmp_path):
    (path := tmp_path / "schema.json").write_bytes(b'\xef\xbb\xbf{"type": "integer"}\r\n')
    assert from_flags(f"--json-schema={path}").given == RunConfig.parse({"json_schema": path}).given
    assert RunConfig.parse({"json_schema": path}).given == {"json_schema": {"type": "integer"}}
    with pytest.raises(InputError, match="must be a JSON object"):
        Defaults().row_options({"json_schema": str(path)})
    with pytest.raises(InputError, match=r"Cannot read missing\.lark"):
        from_flags("--grammar=missing.lark")


def test_a_configuration_may_name_code_and_a_row_may_not():
    steer = from_flags("--require=operator:contains", "--method=vote:answer=string:capwords").steer
    assert (steer.requirements[0].name, steer.method.answer) == ("contains", string.capwords)
    for cells in ({"require": "operator:contains"}, {"method": "vote:answer=string:capwords"}):
        with pytest.raises(InputError):
            Defaults().row_options(cells)


def test_a_methods_text_keeps_its_commas_and_capitals():
    method = from_flags('--method=darwin:mutation_prompt="Rewrite THIS, please: {instruction}",n=4').steer.method
    assert (method.mutation_prompt, method.n) == ("Rewrite THIS, please: {instruction}", 4)


def test_the_short_forms_of_rewards():
    config = from_flags("--reward=a/b:LABEL_1:logit", "--reward=likelihood=0.5", "--require=grounded > 0.5")
    assert config.steer.weights == {"a/b:LABEL_1:logit": 1, "likelihood": 0.5} and config.check()
    assert [spec.kind for spec in config.rewards.values()] == ["grounded", "model", "likelihood"]
    assert config.asks_policy and not from_flags("--principle=It is kind.").asks_policy
