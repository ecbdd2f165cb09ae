"""Whatever a body holds, the fault is the client's and the reply says so."""

import json
import random

import pytest
from fastapi.testclient import TestClient

from rewardsteer.config.defaults import Defaults
from rewardsteer.config.steer_spec import STEER_SETTINGS
from rewardsteer.methods.registry import METHODS
from rewardsteer.server.app import create_app
from rewardsteer.server.protocol import ChatBody, CompletionBody, ScoreBody
from rewardsteer.server.rules import Limits, Rules
from rewardsteer.server.service import Service

NUMBERS = [0, -1, 1, 2, 0.5, 1e-320, 1e308, 2**63, 10**400, float("nan"), float("inf"), True]
TEXTS = [
    "",
    " ",
    "\0",
    "\ufdd0",
    "\u200b",
    "\u0301",
    "\ud800",
    "*",
    "İ",
    "<|im_end|>",
    "{",
    "{x}",
    "a " * 3000,
    "a" * 250,
]
PATTERNS = [
    "(?a)(?u)a",
    "(?L)a",
    "[[:foo:]]",
    "\\N{x}",
    "(" * 140 + ")" * 140,
    "a{9999999999}",
    "(?i)ß",
    "\\p{L}",
    "[^\\s\\S]",
]
THRESHOLDS = ["r<1e999", "r>1e999", "r < ٣"]
PLAIN = [*NUMBERS, *TEXTS, *PATTERNS, *THRESHOLDS]
ODD = [*PLAIN, [], {}, [[]], [None], ["a", ""], {"": {}}, {"type": 1}, {"$ref": "#"}, {"messages": 1}]
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
BODIES = {
    "/v1/chat/completions": (ChatBody, CHAT),
    "/v1/completions": (CompletionBody, {"prompt": "Hi", "max_tokens": 3}),
    "/v1/score": (ScoreBody, {"prompt": "Hi", "responses": ["a"], "steer": {"weights": {"r": 1}}}),
}


@pytest.fixture(scope="module")
def client(steerer, reward):
    defaults = Defaults(rewards={"r": reward})
    service = Service(steerer, "tiny", defaults, Rules(limits=Limits(search_tokens=2000)))
    with TestClient(create_app(service, None), base_url="http://localhost") as client:
        yield client


def odd_requests():
    for path, (kind, body) in BODIES.items():
        for value in ODD:
            yield from ((path, body | {name: each}) for name in kind.model_fields for each in (value, [value]))
    for value in ODD:
        steers = [{key: each} for key in STEER_SETTINGS for each in (value, [value])] + [{"weights": {"r": value}}]
        for name, method in METHODS.items():
            steers += [{"method": {"name": name, key: value}, "weights": {"r": 1}} for key in method().describe()]
        for path in ("/v1/chat/completions", "/v1/score"):
            yield from ((path, BODIES[path][1] | {"steer": steer}) for steer in steers)
        for role in ("system", "user", "assistant"):
            yield "/v1/chat/completions", CHAT | {"messages": [*CHAT["messages"], {"role": role, "content": value}]}


def odd_structures():
    keywords = ["type", "enum", "const", "$ref", "pattern", "format", "minLength", "minimum", "multipleOf", "maxItems"]
    for value in ODD:
        for keyword in (*keywords, "properties", "required", "anyOf"):
            schema = {"type": "object", "properties": {"a": {keyword: value}}, "required": ["a"]}
            yield CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
            yield CHAT | {"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}
        yield CHAT | {"steer": {"grammar": f"start: /{value}/"}}
        for key in ("id", "name", "arguments", "description"):
            function = {"name": "f", "arguments": "{}", key: value}
            asking = {"role": "assistant", "tool_calls": [{"id": "1", "function": function, key: value}]}
            messages = [*CHAT["messages"], asking, {"role": "tool", "tool_call_id": "1", "content": "a"}]
            yield CHAT | {"messages": messages, "tools": [{"function": function}]}


def test_no_odd_value_is_a_server_error(client):
    structures = [("/v1/chat/completions", body) for body in odd_structures()]
    for path, body in random.Random(0).sample([*odd_requests(), *structures], 300):
        reply = client.post(path, content=json.dumps(body))
        assert reply.status_code in (200, 400, 404), (path, body)
