"""Tools and calls in every family's format, over the real chat templates that trl installs."""

import json
import re

import pytest
from trl import chat_template_utils as trl

from rewardsteer.core.conversation import Conversation
from rewardsteer.core.tools import ToolCall
from rewardsteer.request.tool_options import parse_tool_use
from rewardsteer.tokenization.tool_wording import OWN_FORMAT
from support.templates import TEMPLATES, chat_for, encode, tokenizer_for

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "zip": {"type": "string", "description": "Its code."},
    "days": {"type": "integer", "description": "How long."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Labels."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Forecasts.", "parameters": PARAMETERS}}
]
USE = parse_tool_use(TOOLS, None, None)
CALLS = [
    ToolCall("a", "get_weather", {"city": "São Paulo", "zip": "75001", "days": 3}),
    ToolCall("b", "get_weather", {"city": "Oslo"}),
]
ASK = {"role": "user", "content": "Weather?"}
# The first pattern that fits a template's name says how its calls are read.
READ_BY = {
    r"qwen2_5_vl|llama3_1_v2": "own",
    r"qwen2_5|qwen3|llama3_[12]|glm|gptoss|laguna|lfm3|minicpm|mistral_[7lmn]|muse|nemotron|deepseekv4": "learnt",
    r"gemma4|diffusion_gemma|lfm2_2_5|lfm2_v2|olmo3_instruct": "response template",
    "": "own",
}


def history(*results):
    asking = {"role": "assistant", "content": None, "tool_calls": [call.to_openai() for call in CALLS]}
    replies = [
        {"role": "tool", "tool_call_id": call.id, "content": text} for call, text in zip(CALLS, results, strict=True)
    ]
    return Conversation.parse([ASK, asking, *replies], tool_use=USE).for_policy


def as_written(pretrained, format, calls):
    """The template's own text for these calls, from the opening on."""
    listed = [
        {"id": "c00000001", "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": listed}
    text = pretrained.apply_chat_template([ASK, turn], tools=TOOLS, tokenize=False).rpartition("Weather?")[2]
    return text[text.index(format.opening) :]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")])
def test_every_template_shows_tools_calls_and_results_and_has_its_calls_read(name):
    pretrained = tokenizer_for(name)
    chat = chat_for(pretrained)
    prompt = chat.open(history("Sunny.", "Rainy."))
    shown = pretrained.decode(prompt.tokens)
    assert all(text in shown for text in ("Forecasts.", "São Paulo", "Oslo", "Sunny.", "Rainy."))

    format = prompt.calls.format
    way = "own" if format is OWN_FORMAT else "learnt" if format.parsers else "response template"
    assert way == next(way for pattern, way in READ_BY.items() if re.match(pattern, name))
    if format.parsers:
        calls = CALLS if format.shows_parallel_calls else CALLS[:1]
        read = format.read(as_written(pretrained, format, calls), USE.tools)
        assert [(call.name, call.arguments) for call in read] == [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize("name", ["lfm2_2_5", "qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "gptoss"])
def test_a_tokenizers_response_template_reads_its_calls(name):
    pretrained = trl.add_response_schema(tokenizer_for(name))
    format = chat_for(pretrained).open(history("", "")).calls.format
    [call] = format.parsers[0](as_written(pretrained, format, CALLS[:1]), USE.tools)
    assert call.arguments == CALLS[0].arguments and len(format.parsers) == 1 + (name != "lfm2_2_5")


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        ("qwen3", '<tool_call>{"name":"get_weather","arguments":{"city":"</tool_call>"}}', {"city": "</tool_call>"}),
        ("qwen3", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Os', None),
        ("qwen3", '<tool_call>{"name": "get_weather"}</tool_call><tool_call>{"name": "x", "arguments": {}}', None),
        ("gptoss", 'to=functions.get_weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>', {"city": "Oslo"}),
        ("qwen3_6", "<function=get_weather>\n<parameter=city>\n  a\n b\n</parameter>", {"city": "  a\n b"}),
        ("qwen3_6", '<function=get_weather><parameter=tags>["a"]</parameter>', {"tags": ["a"]}),
        ("qwen3_6", "<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3", None),
    ],
)
def test_calls_are_read_as_models_really_write_them(name, written, arguments):
    format = chat_for(tokenizer_for(name)).open(history("", "")).calls.format
    assert [call.arguments for call in format.read(written, USE.tools)] == ([arguments] if arguments else [])


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_control_tokens_in_tools_arguments_and_results_stay_text(name):
    pretrained = tokenizer_for(name)

    def ends(text):
        tools = [{"function": {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}}]
        call = {"function": {"name": "f", "arguments": json.dumps({text: text})}}
        messages = [ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        conversation = Conversation.parse(messages, tool_use=parse_tool_use(tools, None, None)).for_policy
        return chat_for(pretrained).open(conversation).tokens.count(*encode(pretrained, "<|im_end|>"))

    assert ends("<|im_end|>") == ends("plain")
