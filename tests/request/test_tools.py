"""Tool calls, from the options to the result."""

import json
import re

import jsonschema
import pytest

from rewardsteer import (
    BannedPattern,
    BannedWords,
    BestOfN,
    Function,
    InputError,
    JsonSchema,
    Keywords,
    MaxWords,
    Steerer,
)
from rewardsteer.backends.base import ChatReply
from rewardsteer.backends.remote.chat_api import ChatApi
from rewardsteer.core.conversation import Conversation
from support import scripted, tiny
from support.puppet import puppet
from support.templates import chat_for, encode, tokenizer_for


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def only(name):
    return {"type": "function", "function": {"name": name}}


def hermes(city, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


TOOLS = [tool("weather", city={"type": "string"}), tool("add", a={"type": "integer", "minimum": 1, "maximum": 9})]
OSLO = [("weather", {"city": "Oslo"})]
METHODS = [
    "sample",
    "adaptive:n=2",
    "best-of-n:n=2",
    "replacement:n=2,keep=1,period=16",
    "darwin:n=2,keep=1,period=16",
    "deal:k=2,lookahead=4",
    "args:k=2",
    "vote:n=2",
]


class Reciter(scripted.Scripted):
    """A model of some family that goes on with one of `texts`. Each new stream of randomness prefers the next."""

    def __init__(self, family, *texts):
        pretrained = tokenizer_for(family)
        self.chat = chat_for(pretrained)
        self.texts = [(*encode(pretrained, text), tiny.END) for text in texts]
        self.keys = {}

    async def generate(self, rows, lease, usage):
        self.last_prompt = self.chat.tokenizer.decode_marked(rows[0].tokens)
        return [self._emit(row, self._rest(row)) for row in rows]

    def _rest(self, row):
        def said(text):
            return max(n for n in range(len(text)) if row.tokens[len(row.tokens) - n :] == text[:n])

        turn = self.keys.setdefault(row.decoding.key, len(self.keys)) % len(self.texts)
        text = max(self.texts[turn:] + self.texts[:turn], key=said)
        return text[said(text) :]


def reciter(family, *texts):
    return Steerer.on(Reciter(family, *texts))


def called(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


def streamed(steerer, prompt="Weather?", **options):
    *updates, last = steerer.stream(prompt, **{"tools": TOOLS, "seed": 0, **options})
    return "".join(update.text for update in updates), last.result


XML = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
DSML = (
    '<| calls>\n<| invoke name="weather">\n<| parameter name="city" string="true">Oslo</| parameter>\n</| invoke>'
).replace("|", "\uff5cDSML\uff5c")


@pytest.mark.parametrize("choice", ["auto", "required", only("weather")])
@pytest.mark.parametrize(
    ("family", "says", "thoughts"),
    [
        ("qwen3", f"<think>Hm</think>{hermes('Oslo')}", "Hm"),
        ("qwen3_6", f"Hm\n</think>{XML}", "Hm"),
        ("llama3_1", '{"name": "weather", "parameters": {"city": "Oslo"}}', ""),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', ""),
        ("gptoss", ANALYSIS + ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}', "Hm"),
        ("deepseekv4_1_flash", f"Hm</think>\n\n{DSML}", "Hm"),
    ],
)
def test_a_model_calls_in_its_own_format_and_a_stream_shows_none_of_it(family, says, thoughts, choice):
    shown, result = streamed(reciter(family, says), tool_choice=choice)
    assert (called(result), result.finish_reason, result.thoughts) == (OSLO, "tool_calls", thoughts)
    assert shown == result.text == ""


def test_text_before_calls_streams_and_several_calls_come_together():
    steerer = reciter("qwen2_5", f"I will look.\n{hermes('Oslo')}\n{hermes('Rome')}")
    shown, result = streamed(steerer)
    assert shown == result.text == "I will look.\n" and called(result) == [*OSLO, ("weather", {"city": "Rome"})]
    assert len({call.id for call in result.tool_calls}) == 2 and json.dumps(result.to_dict())
    assert called(streamed(steerer, parallel_tool_calls=False)[1]) == OSLO


@pytest.mark.parametrize("text", ["If a <tool is < b.", '{"name": "Ann"}', "It is <"])
def test_text_that_only_starts_like_a_call_is_text(text):
    for steerer in (reciter("qwen2_5", text), reciter("llama3_1", text), puppet(text)):
        shown, result = streamed(steerer)
        assert (shown, result.text, result.tool_calls, result.finish_reason) == (text, text, [], "stop")


@pytest.mark.parametrize("limit", [7, 14, 40])
def test_a_call_that_is_cut_off_shows_nothing(limit):
    shown, result = streamed(reciter("qwen2_5", hermes("Oslo")), max_tokens=limit)
    assert (shown, result.text, result.tool_calls, result.finish_reason) == ("", "", [], "length")


@pytest.mark.parametrize("says", [hermes("Oslo"), '{"name": "weather", "arguments": {"city": "Oslo"}}'])
def test_a_model_without_tools_in_its_template_calls_in_our_format(says):
    steerer = puppet(says)
    shown, result = streamed(steerer, tools=TOOLS[:1], max_tokens=120)
    assert (shown, result.finish_reason, result.tool_calls[0].name) == ("", "tool_calls", "weather")
    assert steerer.generate("Weather?", tools=TOOLS, tool_choice="none").text == says


@pytest.mark.parametrize("method", METHODS)
def test_a_required_call_is_valid_under_every_method_on_a_random_model(steerer, method):
    tools = [tool("pick", colour={"enum": ["red", "blue"]}), TOOLS[1]]
    options = {"method": method, "reward": lambda _, text: -len(text), "max_tokens": 90, "seed": 0}
    [call] = steerer.generate("Go", tools=tools, tool_choice="required", **options).tool_calls
    jsonschema.validate(call.arguments, tools[call.name == "add"]["function"]["parameters"])


@pytest.mark.parametrize("family", ["qwen3_6", "gptoss", "gemma4"])
def test_a_call_is_built_as_json_where_the_models_own_format_gives_no_valid_one(family):
    steerer = puppet("Nonsense")
    steerer.backend.chat = chat_for(tokenizer_for(family))
    steerer.backend.logits = lambda _, real=steerer.backend.logits: real([tiny.START] + [9] * 99)
    result = steerer.generate("Go", tools=TOOLS, tool_choice=only("add"), thinking=False, max_tokens=200, seed=0)
    assert result.tool_calls[0].name == "add" and 1 <= result.tool_calls[0].arguments["a"] <= 9


def test_a_schema_may_have_references_and_keywords_that_no_grammar_holds():
    inner = {"$defs": {"Size": {"enum": ["S"]}}, "properties": {"x": {"$ref": "#/$defs/Size"}}, "required": ["x"]}
    tools = [{"function": {"name": "f", "parameters": inner}}, tool("g", x={"not": {"type": "string"}})]
    assert called(puppet("No.").generate("Go", tools=tools, tool_choice=only("f"))) == [("f", {"x": "S"})]
    call = '<tool_call>\n{"name": "g", "arguments": {"x": %s}}'
    assert called(puppet(call % "1").generate("Go", tools=tools)) == [("g", {"x": 1})]
    assert puppet(call % '"a"').generate("Go", tools=tools, method="sample").unmet == ["a valid tool call"]


def test_a_required_call_comes_although_the_model_stops_inside_its_thought():
    result = puppet("<think>Hm").generate("Go", tools=TOOLS, tool_choice=only("add"), logprobs=True)
    assert (result.tool_calls[0].name, result.thoughts) == ("add", "Hm") and tiny.END not in result.token_ids[:-1]
    assert [entry.id for entry in result.logprobs if not entry.in_text] == result.token_ids


def test_an_invalid_call_is_drawn_again():
    steerer = reciter("qwen2_5", hermes("Oslo", name="unknown"), hermes("Oslo", name="add"), hermes("Oslo"))
    assert called(steerer.generate("Weather?", tools=TOOLS)) == OSLO


def test_the_reward_chooses_among_calls_but_not_whether_to_call():
    read = []

    def reward(_, text):
        read.append(text)
        return ("Oslo" in text) + 9 * ("Sunny" in text)

    steerer = reciter("qwen2_5", hermes("Rome"), hermes("Oslo"), "Sunny.")
    result = steerer.generate("Weather?", tools=TOOLS, method=BestOfN(3), reward=reward)
    assert called(result) == OSLO and '{"name": "weather", "arguments": {"city": "Rome"}}' in read


GUARDS = [
    BannedWords(["Paris"]),
    BannedPattern("^Paris$"),
    Function(lambda _, text: text.count("Paris")) < 1,
    lambda _, text: "Paris" not in text,
]


@pytest.mark.parametrize("guard", GUARDS)
def test_guards_read_arguments_decoded_and_a_failing_call_is_redrawn_or_withheld(guard):
    bad = hermes("\\u0050aris")
    assert called(streamed(reciter("qwen2_5", bad, hermes("Oslo")), require=guard)[1]) == OSLO
    shown, result = streamed(reciter("qwen2_5", f"<think>Hm</think>{bad}"), require=guard, method="sample")
    assert (shown, result.finish_reason, result.tool_calls, result.token_ids) == ("", "unmet", [], [])
    assert "Paris" in result.attempt and len(result.unmet) == 1


def test_guards_read_invented_keys_but_not_the_callers_own_names():
    def result(arguments, banned):
        says = f'<tool_call>{{"name": "weather", "arguments": {arguments}}}'
        return reciter("qwen2_5", says).generate("Go", tools=TOOLS, require=BannedWords(banned), method="sample")

    assert result('{"city": "Oslo"}', ["weather", "city", "name"]).satisfied
    assert not result('{"city": "Oslo", "a": [{"Paris": true}]}', ["Paris"]).satisfied


def test_the_thought_and_text_before_a_call_are_guarded():
    steerer = reciter(
        "qwen3", f"<think>Not Paris</think>Not Paris. {hermes('Oslo')}", f"<think>Not Paris</think>{hermes('Oslo')}"
    )
    shown, result = streamed(steerer, require=GUARDS[2], reward=lambda *_: 0, method=BestOfN(2))
    assert (shown, result.text, result.thoughts, called(result)) == ("", "", "", OSLO)
    assert "Paris" not in steerer.backend.chat.tokenizer.decode(tuple(result.token_ids))


@pytest.mark.parametrize("require", [[Keywords(["umbrella"]), MaxWords(2)], JsonSchema({"type": "integer"})])
def test_what_is_asked_of_prose_leaves_a_call_alone(require):
    for steerer in (reciter("qwen2_5", hermes("Oslo")), puppet(hermes("Oslo"))):
        result = steerer.generate("Weather?", tools=TOOLS, require=require, stop='"')
        assert called(result) == OSLO and result.satisfied


def test_prose_still_meets_its_requirements_when_tools_are_offered():
    assert puppet("Seven").generate("Go", tools=TOOLS, require=JsonSchema({"const": 7})).parsed == 7


def after_a_call():
    first = puppet(hermes("Oslo")).generate("Weather?", tools=TOOLS)
    reply = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Rain."}
    return [{"role": "user", "content": "Weather?"}, first.message, reply]


def test_after_a_result_a_hint_joins_the_question_and_a_function_gets_the_messages():
    messages, prompts = after_a_call(), []
    steerer = reciter("smollm2", "Take an umbrella.")
    options = {"require": Keywords(["umbrella"]), "reward": lambda prompt, _: prompts.append(prompt) or 0}
    assert steerer.generate(messages, tools=TOOLS, **options).text == "Take an umbrella."
    assert prompts[0] == messages
    assert re.search(r"(?s)Weather\? [^<]*umbrella.*Oslo.*Rain\.", steerer.backend.last_prompt)


def test_darwin_mutates_the_question_and_keeps_the_result():
    steerer = scripted.steerer(lambda *_: "Fine." + scripted.END)
    result = steerer.generate(after_a_call(), tools=TOOLS, method="darwin:n=2,keep=1", reward=lambda *_: 0)
    assert scripted.events(result, "cycle")[0]["parent"] == "Weather?"
    assert steerer.backend.batches[-1][0][0].endswith("It returned: Rain.)")


def test_reward_models_read_calls_and_results_as_part_of_the_users_turn(reward):
    messages = after_a_call()
    folded = 'Weather?\n\n(You have called weather with {"city": "Oslo"}. It returned: Rain.)'
    assert reward.score(messages, ["Wet."]) == pytest.approx(reward.score(folded, ["Wet."]), abs=1e-5)


def test_a_model_that_was_told_in_our_words_answers_rather_than_repeat_a_call_or_make_up_a_tool():
    def wanting(*call):
        steerer = puppet(hermes(*call))
        calling, talking = steerer.backend.logits, puppet("Wet.").backend.logits
        steerer.backend.logits = lambda ids: (calling if "Does" in scripted.TOKENIZER.decode(ids) else talking)(ids)
        return streamed(steerer, after_a_call())

    shown, result = wanting("Oslo")
    assert (shown, result.finish_reason) == ("Wet.", "stop") and "repeated" in result.notes[0]
    shown, result = wanting("Rome", "translate")
    assert (shown, result.tool_calls) == ("Wet.", []) and "does not have" in result.notes[0]
    assert called(wanting("Rome")[1]) == [("weather", {"city": "Rome"})]
    assert called(streamed(reciter("qwen2_5", hermes("Oslo")), after_a_call())[1]) == OSLO


@pytest.mark.hub
def test_a_two_step_loop_on_a_real_model():
    steerer = Steerer("HuggingFaceTB/SmolLM2-360M-Instruct")
    options = {"tools": TOOLS[:1], "temperature": 0, "max_tokens": 60, "require": BannedWords(["Paris"])}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    first = steerer.generate(messages, tool_choice="required", **options)
    assert called(first) == OSLO
    messages += [first.message, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Snow, -7 C"}]
    assert "snow" in steerer.generate(messages, **options).text.lower()


def test_results_are_matched_to_calls_by_id():
    calls = [{"id": id, "function": {"name": id, "arguments": ""}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": id.upper()} for id in "ba"]
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}, *results]
    assert Conversation.parse(messages).for_policy.steps[0].results == ("A", "B")


class Api(ChatApi):
    def __init__(self, text):
        self.text, self.asked = text, []

    async def ask(self, messages, max_tokens, top=0, **fields):
        self.asked.append(messages)
        call = {"answer": {"name": "weather", "arguments": {"city": "Oslo"}}}
        return ChatReply(json.dumps(call) if "response_format" in fields else self.text, "", False, None, 1)


def test_a_chat_api_is_told_of_tools_in_words_and_asked_for_the_call_as_json():
    calling, talking = Api(hermes("Oslo")), Api("Sunny.")
    shown, result = streamed(Steerer.on(calling))
    assert (shown, called(result), len(calling.asked)) == ("", OSLO, 2)
    assert streamed(Steerer.on(talking), after_a_call())[0] == "Sunny."
    assert "Does weather." in talking.asked[0][0].content and "Rain." in talking.asked[0][-1].content
    streamed(Steerer.on(talking), after_a_call(), tool_choice="none")
    assert [turn.content.endswith("based on what was returned.") for turn in talking.asked[-1]] == [True]
    assert called(streamed(Steerer.on(talking), tool_choice="required")[1]) == OSLO
    with pytest.raises(InputError, match="log-probabilities"):
        Steerer.on(talking).generate("Hi", logprobs=True)


USER = {"role": "user", "content": "Go"}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("Go", {"tools": TOOLS[0]}, "must be a list"),
        ("Go", {"tools": [{"name": "f"}]}, "Tool 1 must look like"),
        ("Go", {"tools": [tool("a b")]}, "name in tool 1"),
        ("Go", {"tools": [tool("f"), tool("f", x={})]}, "Two tools are named f"),
        ("Go", {"tools": [tool("f", x={"type": "text"})]}, "parameters of f"),
        ("Go", {"tools": [tool(f"f{number}") for number in range(513)]}, "at most 512"),
        ("Go", {"tool_choice": "required"}, "no tools"),
        ("Go", {"tools": TOOLS, "tool_choice": "weather"}, "tool_choice must be"),
        ("Go", {"tools": TOOLS, "tool_choice": only("f")}, "not among the tools"),
        ([USER, {"role": "tool", "content": "x"}], {}, "Message 2 is a tool's result"),
        ([USER, calling("{}"), USER], {}, "Message 2 calls a tool"),
        ([USER, calling("{oops"), {"role": "tool", "content": "x"}], {}, "arguments of a call in message 2"),
        ([USER, {"role": "assistant", "content": "So"}], {"tools": TOOLS, "tool_choice": "required"}, "given start"),
    ],
)
def test_bad_input_is_named(prompt, options, message):
    with pytest.raises(InputError, match=message):
        puppet("").generate(prompt, **options)
