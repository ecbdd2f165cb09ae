"""How a model writes tool calls, as learnt from its chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rewardsteer.core.conversation import Message
from rewardsteer.core.tokens import common_prefix_length
from rewardsteer.core.tools import Tool, ToolCall, ToolStep
from rewardsteer.errors import InputError
from rewardsteer.tokenization.call_parsers import (
    NAME,
    SAMPLE_CALL,
    SAMPLE_TOOL,
    LearntParser,
    Parser,
    parser_of_template,
)
from rewardsteer.tokenization.template import Template

_TAG = re.compile(r"\s*(?:<[^<>]+>|\[[A-Z_]+\])")
_QUESTION = Message("user", "Hi")
_RESULTS = ("50172839", "68405913")


class CallFormat(NamedTuple):
    """The way in which a model begins a call, and how its calls are read."""

    opening: str  # all that comes before the tool's name
    parsers: tuple[Parser, ...] = ()
    shows_parallel_calls: bool = False  # If not, its template takes one call for each turn.

    @classmethod
    def learn(
        cls, template: Template, response_template: Mapping[str, Any] | None, has_channels: bool
    ) -> "CallFormat | None":
        """The format of a template that shows the model its tools, its calls and their results."""
        asked = _rendered(template, [_QUESTION], add_generation_prompt=True)
        step = ToolStep(1, "", (SAMPLE_CALL,), _RESULTS[:1])
        answered = _rendered(template, [_QUESTION, step], add_generation_prompt=True)
        called = _rendered(template, [_QUESTION, step._replace(results=())])
        # On channels, a call and an answer have different headers, which may begin alike.
        without = asked if has_channels else _rendered(template, [_QUESTION, Message("assistant", "0")])
        sample = called[common_prefix_length(called, without) :]
        opening = sample.partition(NAME)[0]
        if not (SAMPLE_TOOL.description in asked and _RESULTS[0] in answered and NAME in sample):
            return None
        if not opening.strip() or _QUESTION.content in opening or (has_channels and _TAG.match(opening)):
            return None
        learnt = LearntParser.of(sample)
        parsers: list[Parser] = [learnt] if learnt(sample, [SAMPLE_TOOL]) == [SAMPLE_CALL] else []
        if response_template and "tool_calls" in response_template.get("fields", ()):
            parsers.insert(0, parser_of_template(response_template))
        return cls(opening, tuple(parsers), _shows_parallel_calls(template))

    @property
    def tag(self) -> str:
        """The tag that begins a call, if one does."""
        found = _TAG.match(self.opening)
        return found[0] if found else ""

    def openers(self, tools: Sequence[Tool]) -> list[str]:
        """The texts that show a call to have begun. Without a tag they need the name: prose may start alike."""
        return [self.tag.strip()] if self.tag else [self.opening.lstrip() + tool.name for tool in tools]

    def read(self, written: str, tools: Sequence[Tool]) -> list[ToolCall]:
        """The calls in a text that starts with one and has its control tokens. There are none if it is malformed."""
        return next(filter(None, (parse(written, tools) for parse in self.parsers)), [])


def _shows_parallel_calls(template: Template) -> bool:
    second = ToolCall("", "tool17482", {})
    rendered = _rendered(template, [_QUESTION, ToolStep(1, "", (SAMPLE_CALL, second), _RESULTS)])
    return second.name in rendered.rpartition(_RESULTS[0])[0]


def _rendered(template: Template, turns: list[Message | ToolStep], **options: bool) -> str:
    try:
        return template.render(turns, None, [SAMPLE_TOOL], **options)
    except InputError:
        return ""
