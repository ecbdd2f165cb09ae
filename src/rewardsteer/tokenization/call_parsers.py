"""Reads tool calls as a model writes them: with its own response template, or by what its chat template shows."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rewardsteer.core.conversation import TOOL_NAME
from rewardsteer.core.tools import Tool, ToolCall

Arguments = dict[str, Any]
# From the text of some calls, with its control tokens, to the calls. Text that it cannot read gives none.
Parser = Callable[[str, Sequence[Tool]], list[ToolCall]]

# The call that a template is shown, to see how it writes one.
NAME, TEXT_KEY, NUMBER_KEY, TEXT, NUMBER = "tool58213", "key40967", "key71305", "text62894", 93146
SAMPLE_CALL = ToolCall("", NAME, {TEXT_KEY: TEXT, NUMBER_KEY: NUMBER})
_PROPERTIES = {TEXT_KEY: {"type": "string"}, NUMBER_KEY: {"type": "integer"}}
SAMPLE_TOOL = Tool(NAME, "about35720", json.dumps({"type": "object", "properties": _PROPERTIES, "required": []}))

_UP_TO_JSON = re.compile(r"[^{}]{0,80}(?=\{)")
_UP_TO_TAG = re.compile(r"[^<]*")


def parser_of_template(response_template: Mapping[str, Any]) -> Parser:
    """transformers' parser for a tokenizer's `response_template`."""

    def parse(written: str, tools: Sequence[Tool]) -> list[ToolCall]:
        from transformers.utils.chat_parsing import parse_response

        described: list[Any] = [tool.to_openai() for tool in tools]
        try:
            message = parse_response(written, dict(response_template), prefix="", tools=described)
            functions = [call.get("function", call) for call in message["tool_calls"]]
            return [ToolCall("", function["name"], function.get("arguments") or {}) for function in functions]
        except Exception:  # Its errors for text that does not fit have no common type.
            return []

    return parse


@dataclass(frozen=True)
class LearntParser:
    """Reads calls that are laid out like a sample: a name, and then JSON or a pair of tags for each argument."""

    naming: re.Pattern[str]
    tags: "_Tags | None"

    @classmethod
    def of(cls, sample: str) -> "LearntParser":
        """The parser for a template that writes `SAMPLE_CALL` as `sample`."""
        lead = sample.partition(TEXT_KEY)[0].rpartition(NAME)[0]
        mark = lead[max(0, *map(lead.rfind, "<[{")) :]
        return cls(re.compile(rf"{_loosely(mark)}\s*({TOOL_NAME.pattern})", re.ASCII), _Tags.of(sample))

    def __call__(self, written: str, tools: Sequence[Tool]) -> list[ToolCall]:
        """All the calls in `written`, or none if one of them is malformed."""
        schemas = {tool.name: tool.parameters for tool in tools}
        calls = []
        end = 0
        try:
            while named := self.naming.search(written, end):
                if self.tags:
                    arguments, end = self.tags.read(written, named.end(), schemas.get(named[1], {}))
                else:
                    arguments, end = _read_json(written, named.end())
                calls.append(ToolCall("", named[1], arguments))
        except (ValueError, RecursionError):
            return []
        return calls


class _Tags(NamedTuple):
    """The tags around each argument, where a string stands bare."""

    opening: re.Pattern[str]
    argument: re.Pattern[str]

    @classmethod
    def of(cls, sample: str) -> "_Tags | None":
        layout = re.search(rf"(?s){TEXT_KEY}(.*){TEXT}(\s*<.*)(<.*){NUMBER_KEY}(.*){NUMBER}", sample)
        if layout is None:
            return None
        before_text, closing, opening, before_number = layout.groups()
        pad = r"\n?" if before_text.endswith("\n") else ""
        before = f"{_loosely(before_text)}|{_loosely(before_number)}"
        argument = rf"(?s)\s*{_loosely(opening)}([^<>\n]+?)(?:{before}){pad}(.*?){pad}{_loosely(closing)}"
        return cls(re.compile(rf"\s*{_loosely(opening)}"), re.compile(argument))

    def read(self, written: str, start: int, schema: Mapping[str, Any]) -> tuple[Arguments, int]:
        skipped = _UP_TO_TAG.match(written, start)
        end = skipped.end() if skipped else start
        arguments = {}
        while self.opening.match(written, end):
            if not (found := self.argument.match(written, end)):
                raise ValueError("An argument does not end.")
            arguments[found[1]] = _typed(found[2], schema.get("properties", {}).get(found[1]))
            end = found.end()
        return arguments, end


def _read_json(written: str, start: int) -> tuple[Arguments, int]:
    if not (skipped := _UP_TO_JSON.match(written, start)):
        raise ValueError("No arguments follow the name.")
    return json.JSONDecoder(strict=False).raw_decode(written, skipped.end())


def _typed(text: str, schema: object) -> Any:
    """Only the schema tells the string 7 from the number."""
    kinds = _kinds(schema)
    as_json = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    with suppress(ValueError):
        value = json.loads(as_json)
        if "string" not in kinds or (value is None and "null" in kinds):
            return value
    return text


def _kinds(schema: object) -> list[object]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type")
    branches = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return [*(own if isinstance(own, list) else [own]), *(kind for branch in branches for kind in _kinds(branch))]


def _loosely(mark: str) -> str:
    """A pattern for `mark`, with any whitespace or none where it has some inside."""
    return r"\s*".join(map(re.escape, mark.split()))
