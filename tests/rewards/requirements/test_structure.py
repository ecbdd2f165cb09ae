"""JSON, choices and grammars by construction. A random model has no idea of them, so the filters do all the work."""

import json
import math
import pickle
import re
from collections import Counter
from typing import Literal

import jsonschema
import pydantic
import pytest
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from rewardsteer import BannedWords, Choice, Grammar, InputError, JsonSchema, MaxChars, Regex, Steerer
from rewardsteer.engine.scheduler import Scheduler
from rewardsteer.rewards.requirements.structure import json_validation
from support import tiny
from support.puppet import puppet

METHODS = ["adaptive", "sample", "best-of-n:n=2", "replacement:period=5", "darwin:period=9", "deal:k=2,lookahead=2"]
SUM = 'start: term ("+" term)* "=?"\nterm: /[0-9]+/ | "(" term ("*" term)+ ")"'


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT = {"type": "string"}
PERSON = fields(name=TEXT, age={"type": "integer", "minimum": 18})
SCHEMAS = [
    PERSON,
    {"type": "object"},
    {"type": "array", "items": fields(first_name=TEXT, tags={"type": "array", "items": TEXT}), "minItems": 1},
    fields(to={"type": "string", "format": "email"}, on={"type": "string", "format": "date"}),
    fields(code={"type": "string", "pattern": r"^[A-Z]{2}-\d+$"}, note={"type": "string", "minLength": 9}),
    fields(share={"type": "number", "exclusiveMinimum": 0, "maximum": 1}, kind={"enum": ["a", None, 3]}),
    {"anyOf": [fields(left={"$ref": "#"}, right={"$ref": "#"}), {"type": "null"}]},
    {"type": "object", "properties": {"next": {"$ref": "#"}, "secret": {"type": "string", "format": "password"}}},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_json_is_complete_within_the_limit(steerer, schema):
    results = steerer.batch(list("abcdef"), method="sample", require=JsonSchema(schema), max_tokens=56, seed=0)
    for result in results:
        assert result.finish_reason == "stop" and result.parsed == json.loads(result.text), result.attempt
        assert not [event for event in result.trace if event["event"] == "repair"]
        jsonschema.validate(result.parsed, schema)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_chooses_among_valid_answers(steerer, reward, method):
    options = {"method": method, "reward": reward, "max_tokens": 32, "seed": 1}
    result = steerer.generate("Hi", require=JsonSchema(PERSON), **options)
    assert result.parsed["age"] >= 18 and all(candidate.satisfied for candidate in result.candidates)
    assert steerer.generate("Hi", require=Choice(["yes", "no"]), **options).parsed in ("yes", "no")
    assert re.fullmatch(r"[\d+*()]+=\?", steerer.generate("Hi", require=Grammar(SUM), **options).text)


def test_a_period_does_not_change_the_answer(steerer):
    """The state after a cut is rebuilt from the tokens, and must be the one that was cut."""
    options = {"require": JsonSchema(SCHEMAS[2]), "max_tokens": 56, "temperature": 0, "reward": lambda *_: 0}
    whole, cut = (
        steerer.generate("Hi", method=each, **options) for each in ("sample", "replacement:n=2,keep=1,period=3")
    )
    assert whole.token_ids == cut.token_ids


def test_json_on_the_stock_backend(tmp_path):
    stock = Steerer(tiny.save(tiny.policy("bloom"), tmp_path), dtype="float32")
    result = stock.generate("Hi", method="sample", require=JsonSchema(PERSON), max_tokens=32, seed=0)
    assert result.stats.backend == "stock" and result.parsed["age"] >= 18


def test_a_sentencepiece_tokenizer():
    """Its tokens carry a mark for a space, and its decoder drops the first."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["\u2581", "a", "\u2581a"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("\u2581", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    inner.add_special_tokens(["<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|im_end|>", chat_template=tiny.CHATML)
    steerer = Steerer(tiny.policy(eos_token_id=259, bos_token_id=None), tokenizer=tokenizer, dtype="float32")
    for require in (JsonSchema(PERSON), Choice(["a a", "\u00e9"]), Regex(r"^a a \d+ a$"), Regex("a a$")):
        result = steerer.generate("Hi", method="sample", require=require, max_tokens=32, seed=0)
        assert result.satisfied and not result.trace, result.attempt


def test_forced_tokens_cost_no_steps(steerer, monkeypatch):
    steps, step = [], Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda self: steps.append(1) or step(self))
    schema = fields(a_rather_long_name={"const": "and quite a long value"})
    assert len(steerer.generate("Hi", method="sample", require=JsonSchema(schema), seed=0).token_ids) > 45
    assert len(steps) < 20


def test_a_pydantic_class_is_parsed_and_its_validators_count(steerer):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=1, le=4)

        @pydantic.field_validator("legs")
        @classmethod
        def is_even(cls, legs):
            assert legs % 2 == 0
            return legs

    result = steerer.generate("Hi", require=JsonSchema(Pet), seed=0)
    assert isinstance(result.parsed, Pet) and json.loads(json.dumps(result.to_dict()))["parsed"]["legs"] in (2, 4)
    assert JsonSchema(Pet).score("Hi", ['{"legs": 2, "kind": "cat"}', '{"kind": "cat", "legs": 3}', "{"]) == [1, 0, 0]


def test_the_model_is_told_of_the_fields():
    class Part(pydantic.BaseModel):
        size: Literal["S", "L"] = pydantic.Field(description="How big")
        parts: list["Part"] | None

    class Order(pydantic.BaseModel):
        note: str
        items: list[Part]

    told = 'Answer in JSON with these fields: note, items (size (How big; one of "S", "L"), parts).'
    assert JsonSchema(Order).instruction(None) == told
    assert '{"type": "string"}' in JsonSchema(TEXT).instruction(None)


def test_too_few_tokens_withhold_the_answer_and_say_why(steerer):
    result = steerer.generate("Hi", method="sample", require=JsonSchema(PERSON), max_tokens=9)
    assert (result.text, result.parsed, result.unmet) == ("", None, ["json_schema"])
    assert "raise max_tokens" in result.notes[0]


def test_json_beside_other_limits(steerer):
    options = {"method": "sample", "max_tokens": 70, "seed": 2}
    assert len(steerer.generate("Hi", require=[JsonSchema(PERSON), MaxChars(30)], **options).text) in range(20, 31)
    assert steerer.generate("Hi", require=JsonSchema({"const": 1}), min_tokens=9, **options).parsed == 1
    given = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '{"name": "Zo'}]
    assert steerer.generate(given, require=JsonSchema(PERSON), **options).parsed["name"].startswith("Zo")
    given[1]["content"] = "Sure"
    with pytest.raises(InputError, match="already breaks json_schema"):
        steerer.generate(given, require=JsonSchema(PERSON))


def test_no_stop_string_cuts_json():
    wanted = '{\n"name": "a; b",\n"age": 30}'
    result = puppet(wanted).generate("Hi", method="sample", require=JsonSchema(PERSON), stop=["\n", "; "])
    assert result.satisfied and result.finish_reason == "stop"


@pytest.mark.parametrize(
    ("schema", "start", "unit", "most"),
    [
        (TEXT, '"', "la ", 100),
        (TEXT, '"', "ha", 100),
        ({"type": "number"}, "2.", "718281828459045", 20),
        ({"type": "string", "format": "time"}, '"23:59:59.', "9", 20),
        ({"type": "array", "items": TEXT}, "[", '"again", ', 110),
    ],
)
def test_a_value_that_never_ends_is_closed(schema, start, unit, most):
    result = puppet(start + unit * 400).generate("Hi", method="sample", require=JsonSchema(schema))
    assert result.satisfied and result.text.startswith(start + unit) and len(result.text) <= most


def test_a_string_is_closed_between_words_and_later_fields_get_room():
    sentences = "One is here. Another follows. Then comes a third. So it goes on. And on, and on."
    result = puppet(f'{{"name": "{sentences}').generate(
        "Hi", method="sample", require=JsonSchema(PERSON), max_tokens=90
    )
    assert result.parsed["name"].endswith(".") and sentences.startswith(result.parsed["name"])


@pytest.mark.parametrize(
    ("require", "answer"), [(JsonSchema(PERSON), '{"name": "a", "age": 20}'), (Regex(r"^\d+$"), "42")]
)
@pytest.mark.parametrize("method", ["sample", "replacement:period=3"])
def test_thoughts_stay_free(require, answer, method):
    steerer = puppet(f"<think>Hm, well.</think>\n\n{answer}")
    result = steerer.generate("Hi", method=method, require=require, reward=lambda *_: 0)
    assert (result.thoughts, result.text) == ("Hm, well.", answer)


def test_a_choice_is_scored_after_the_thought():
    result = puppet("<think>Hm.</think>\n\nbeta").generate("Hi", require=Choice(["alpha", "beta", "bet"]))
    assert (result.thoughts, result.text, result.parsed) == ("Hm.", "beta", "beta")


def test_a_choice_goes_by_the_whole_label(steerer):
    model, tokenizer = tiny.policy(), tiny.tokenizer()

    def probability(prompt, label):
        start, tokens = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, label))
        logprobs = model(torch.tensor([start + tokens])).logits[0, len(start) - 1 : -1].log_softmax(-1)
        return math.exp(logprobs[range(len(tokens)), tokens].sum().item())

    choice = Choice(["11", "12", "13", "21", "34"])
    choice.instruction = lambda _: None
    prompts = {text: f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in "abcdefghijkl"}
    shares = {
        text: {label: probability(prompt, label) + probability(prompt, f" {label}") for label in choice.labels}
        for text, prompt in prompts.items()
    }
    results = steerer.batch(list(prompts), method="sample", require=choice, temperature=0)
    assert [result.text for result in results] == [max(own, key=own.get) for own in shares.values()]
    by_first_token = [max("123", key=lambda first: probability(prompt, first)) for prompt in prompts.values()]
    assert by_first_token != [result.text[0] for result in results]

    options = {"method": "sample", "require": choice, "temperature": 1}
    counts = Counter(steerer.generate("a", seed=seed, **options).text for seed in range(150))
    total = sum(shares["a"].values())
    assert {label: counts[label] / 150 for label in choice.labels} == pytest.approx(
        {label: share / total for label, share in shares["a"].items()}, abs=0.1
    )


def test_a_label_is_not_credited_with_a_longer_one():
    choice = Choice(["no", "no way", "yes"])
    assert [puppet(text).generate("Hi", require=choice).text for text in ("no way", "No.")] == ["no way", "no"]


def test_a_choice_is_never_withheld():
    steerer, choice = puppet("certainly"), Choice(["certainly", "no"])
    assert steerer.generate("Hi", require=choice, min_tokens=30).text == "certainly"
    assert steerer.generate("Hi", require=choice, max_tokens=2).text == "no"
    assert steerer.generate("Hi", require=[choice, BannedWords(["certainly"])]).text == "no"
    assert steerer.generate("Hi", require=[Regex("^n"), choice]).text == "no"
    assert steerer.generate("Hi", require=choice, stop="tain").text == "no"
    with pytest.raises(InputError, match="shortest label"):
        steerer.generate("Hi", require=choice, max_tokens=1)
    with pytest.raises(InputError, match="No label"):
        steerer.generate("Hi", require=[choice, MaxChars(1)])


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (JsonSchema, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (JsonSchema, {"properties": {"a": {"not": {}}}, "x-guidance": {"lenient": True}}, '"not"'),
        (JsonSchema, {"oneOf": [TEXT, {}]}, "oneOf .* write anyOf"),
        (JsonSchema, {"$ref": "other.json"}, "other.json"),
        (JsonSchema, {"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        (JsonSchema, {"type": "text"}, r"not valid at \$.type"),
        (JsonSchema, {"const": math.nan}, "written as JSON"),
        (JsonSchema, {"description": "a" * 100_000}, "100,000 characters"),
        (JsonSchema, json.loads('{"items":' * 400 + "{}" + "}" * 400), "too deeply"),
        (JsonSchema, '{"type": "object"}', "a dict or a pydantic class"),
        (Grammar, "start: missing", "missing"),
        (Choice, "yes", "takes a list"),
        (Choice, ["a", " "], "none may be empty"),
        (Choice, map(str, range(1001)), "at most 1,000"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(kind, given, message):
    with pytest.raises(InputError, match=message) as caught:
        kind(given)
    assert "\n" not in str(caught.value)


def test_only_real_json_counts():
    assert JsonSchema({}).score("Hi", ["NaN", "1e999", "[1] and", "[" * 9999, " [1]\n"]) == [0, 0, 0, 0, 1]


def test_a_slow_pattern_in_a_schema_is_given_up(monkeypatch):
    monkeypatch.setattr(json_validation, "VALIDATION_SECONDS", 0.01)
    with pytest.raises(InputError, match="simplify"):
        JsonSchema({"type": "string", "pattern": "^(a|aa)+$"}).score("Hi", [f'"{"a" * 90}b"'])


def test_they_can_be_pickled():
    for requirement, text in [
        (JsonSchema(TEXT), '"a"'),
        (Choice(["a"]), "a"),
        (Grammar(SUM), "1=?"),
        (Regex("a$"), "a"),
    ]:
        assert pickle.loads(pickle.dumps(requirement)).score("Hi", [text, "?"])[0] == 1
