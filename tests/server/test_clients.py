"""Ordinary clients against a real model, with the operator's reward and guard on."""

import json
from typing import Literal

import instructor
import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from support import SMOL
from support.serving import serve

pytestmark = pytest.mark.hub

REWARD = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What is the weather in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]
OPTIONS = {"model": "tiny", "max_tokens": 32, "seed": 0}


class Forecast(BaseModel):
    """A forecast for one city."""

    city: Literal["Oslo", "Paris"]
    is_raining: bool


@tool
def weather(city: Literal["Oslo", "Paris"]) -> str:
    """The weather in a city."""
    return f"It is snowing in {city}."


def weather_tool(*cities):
    parameters = {"type": "object", "properties": {"city": {"enum": list(cities)}}, "required": ["city"]}
    return {
        "type": "function",
        "function": {"name": "weather", "parameters": parameters | {"additionalProperties": False}},
    }


@pytest.fixture(scope="module")
def server():
    guarded = "--reward", REWARD, "--ban", "Paris", "--method", "best-of-n:n=2", "--open", "requirements,prefill"
    with serve("--model", SMOL, *guarded) as server:
        yield server


@pytest.fixture(scope="module")
def chain(server):
    return ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, **OPTIONS)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The client warns of its own parsed message.
def test_openai_parses_a_structured_answer(server):
    reply = server.client.chat.completions.parse(messages=ASKED, response_format=Forecast, **OPTIONS)
    message = reply.choices[0].message
    assert message.parsed.city == "Oslo" and reply.steer["parsed"] == message.parsed.model_dump()
    assert list(reply.steer["rewards"]) == [REWARD]
    assert server.chat([*ASKED, message, {"role": "user", "content": "Thanks."}], max_completion_tokens=1).choices


def test_openai_streams_a_tool_loop(server):
    tools = [weather_tool("Oslo", "Paris")]
    with server.client.chat.completions.stream(
        messages=ASKED, tools=tools, tool_choice="required", **OPTIONS
    ) as stream:
        [choice] = stream.get_final_completion().choices
    call = choice.message.tool_calls[0]
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oslo"})
    results = [{"role": "tool", "tool_call_id": each.id, "content": "Snow."} for each in choice.message.tool_calls]
    chunks = server.chat([*ASKED, choice.message, *results], tools=tools, tool_choice="none", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).strip()


def test_a_guard_reads_a_calls_arguments(server):
    reply = server.chat(
        QUESTION, tools=[weather_tool("Paris")], tool_choice="required", max_completion_tokens=32, logprobs=True
    )
    assert reply.choices[0].finish_reason == "content_filter" and "Paris" not in reply.model_dump_json()


def test_what_follows_a_prefill_passes_the_guard_by_itself(server):
    start = {"role": "assistant", "content": "The capital of France is the city of"}
    reply = server.chat([{"role": "user", "content": "What is the capital of France?"}, start])
    assert reply.steer["satisfied"] and "paris" not in reply.choices[0].message.content.lower()


def test_langchain_structures_calls_and_streams(chain):
    assert chain.with_structured_output(Forecast).invoke(QUESTION).city == "Oslo"
    asking = chain.bind_tools([weather], tool_choice="weather").invoke(QUESTION)
    result = weather.invoke(asking.tool_calls[0])
    assert result.content == "It is snowing in Oslo."
    chunks = list(chain.bind_tools([weather]).stream([*ASKED, asking, result]))
    whole = sum(chunks[1:], chunks[0])
    assert (whole.content or whole.tool_calls) and whole.response_metadata["finish_reason"] != "content_filter"


def test_instructors_default_mode(server):
    client = instructor.from_openai(server.client)
    assert client.create(messages=ASKED, response_model=Forecast, max_retries=1, **OPTIONS).city == "Oslo"
