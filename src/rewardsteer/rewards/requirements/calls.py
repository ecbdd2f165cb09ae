"""Requirements on tool calls. They read the calls as JSON objects, each with a name and arguments, one to a line."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from rewardsteer.core.conversation import Conversation, check_object
from rewardsteer.core.tools import Tool, ToolCall
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.requirements.base import Constraint, Requirement
from rewardsteer.rewards.requirements.grammar import MAX_SOURCE
from rewardsteer.rewards.requirements.json_schema import JsonSchema
from rewardsteer.rewards.requirements.structure.json_syntax import Schema
from rewardsteer.rewards.requirements.structure.json_validation import validates

VALID_CALL = "a valid tool call"
_REMARKS = ("description", "title", "$schema", "$id")


def read_calls(text: str) -> list[ToolCall]:
    """The calls in `text`, or none unless it is nothing but calls."""
    calls = []
    try:
        while text := text.lstrip():
            value, end = json.JSONDecoder().raw_decode(text)
            calls.append(ToolCall("", str(value["name"]), check_object("A call's arguments", value["arguments"])))
            text = text[end:]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    return calls


class ValidCalls(Requirement):
    """Each call names one of `tools`, and its arguments meet that tool's schema."""

    name = VALID_CALL
    fixes_form = True

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._schemas = {tool.name: tool.source for tool in tools}

    def accepts(self, text: str) -> bool:
        """Whether the finished `text` meets it."""
        calls = read_calls(text)
        return bool(calls) and all(
            call.name in self._schemas and validates(self._schemas[call.name], call.arguments) for call in calls
        )

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        """1 for valid calls, and for any that are unfinished."""
        return [float(not finished or self.accepts(text)) for text, finished in responses]


class CallSchema(JsonSchema):
    """One call of one of `tools`, built within a grammar. The policy is told `hint`."""

    name = VALID_CALL

    def __init__(self, tools: Sequence[Tool], hint: str) -> None:
        schemas = [_enforceable(tool.source) for tool in tools]
        while sum(map(len, schemas)) > MAX_SOURCE / 2:
            schemas[schemas.index(max(schemas, key=len))] = _enforceable("{}")
        definitions = {f"tool{at}": _moved(schema, f"#/$defs/tool{at}") for at, schema in enumerate(schemas)}
        ways = [_call_schema(tool.name, f"#/$defs/{key}") for tool, key in zip(tools, definitions, strict=True)]
        super().__init__({"anyOf": ways, "$defs": definitions})
        self._hint = hint

    def instruction(self, conversation: Conversation) -> str:
        """The given hint, since the model has been shown the schemas."""
        return self._hint


class OnArguments(Requirement):
    """Another requirement, which reads the arguments of finished calls as plain text, with a line for each value."""

    def __init__(self, inner: Requirement, tools: Sequence[Tool]) -> None:
        self.name = inner.name
        self._inner = inner
        # The names of parameters are the caller's own words, and no other call could avoid them.
        self._given = {text for tool in tools for text in _keys(tool.parameters)}

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        """The other requirement's worst score for each response."""
        texts = [self._texts(text) if finished else [] for text, finished in responses]
        scores = iter(await self._inner.checked([Response(text) for own in texts for text in own], context))
        return [min([next(scores) for _ in own], default=1.0) for own in texts]

    def _texts(self, text: str) -> list[str]:
        """All values together, and for a quick check each by itself too, since a pattern may be anchored."""
        values = [value for call in read_calls(text) for value in self._values(call.arguments) if value.strip()]
        return ["\n".join(values), *(values if isinstance(self._inner, Constraint) else ())] if values else []

    def _values(self, value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            yield from self._values([[None if key in self._given else key, item] for key, item in value.items()])
        elif isinstance(value, list):
            yield from (text for item in value for text in self._values(item))
        elif not isinstance(value, bool | None):
            yield str(value)


def _keys(schema: Any) -> Iterator[str]:
    """The names of the properties that `schema` lists, at any depth."""
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from schema["properties"]
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _keys(inner)


def _call_schema(name: str, arguments: str) -> Schema:
    properties = {"name": {"const": name}, "arguments": {"$ref": arguments}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@lru_cache(1024)
def _enforceable(source: str) -> str:
    """A schema without its remarks, or else that of any object, if no grammar can hold it."""
    schema = json.loads(source, object_hook=_without_remarks) | {"type": "object"}
    try:
        JsonSchema(schema)
    except InputError:
        schema = {"type": "object"}
    return json.dumps(schema)


def _without_remarks(node: Schema) -> Schema:
    return {key: value for key, value in node.items() if key not in _REMARKS or not isinstance(value, str)}


def _moved(source: str, place: str) -> Schema:
    """A schema whose references still hold when it stands at `place` in another."""

    def move(node: Schema) -> Schema:
        target = node.get("$ref")
        return node | {"$ref": place + target[1:]} if isinstance(target, str) and target.startswith("#") else node

    return dict(json.loads(source, object_hook=move))
