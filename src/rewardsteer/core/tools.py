"""The tools that a request offers, and calls to them."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool."""

    id: str
    name: str
    arguments: dict[str, Any] = field(hash=False)

    def to_openai(self) -> dict[str, Any]:
        """The call as an item of an assistant message's `tool_calls`."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}

    def as_text(self) -> str:
        """The name and arguments as one line of JSON, which is how rewards read a call."""
        return json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False)


class Tool(NamedTuple):
    """A function that the model may call. `source` is the JSON Schema of its arguments, as text."""

    name: str
    description: str
    source: str

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of its arguments."""
        return dict(json.loads(self.source))

    def to_openai(self) -> dict[str, Any]:
        """The tool as an item of `tools`, which is also how chat templates take it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class ToolUse(NamedTuple):
    """The tools that the model is shown, and how it may call them. With `tool_choice="none"` there are none."""

    tools: tuple[Tool, ...] = ()
    is_required: bool = False
    only: str | None = None  # the name of the tool that must be called
    is_parallel: bool = True

    @property
    def allowed(self) -> tuple[Tool, ...]:
        """The tools that a call may name."""
        return tuple(tool for tool in self.tools if self.only in (None, tool.name))


NO_TOOLS = ToolUse()


class ToolStep(NamedTuple):
    """An assistant's turn that called tools, with a result for each call. It follows `after` plain messages."""

    after: int
    text: str
    calls: tuple[ToolCall, ...]
    results: tuple[str, ...]

    def to_openai(self) -> list[dict[str, Any]]:
        """The assistant's message, and then the tools' messages."""
        asking = {"role": "assistant", "content": self.text, "tool_calls": [call.to_openai() for call in self.calls]}
        answered = zip(self.calls, self.results, strict=True)
        return [asking, *({"role": "tool", "tool_call_id": call.id, "content": result} for call, result in answered)]

    def one_by_one(self) -> list["ToolStep"]:
        """A step for each call."""
        answered = enumerate(zip(self.calls, self.results, strict=True))
        return [ToolStep(self.after, "" if at else self.text, (call,), (result,)) for at, (call, result) in answered]

    def as_text(self) -> str:
        """Each call and its result as part of the user's turn, for a reader that knows nothing of tools."""
        lines = [f"(You have said: {self.text.strip()})"] if self.text.strip() else []
        for call, result in zip(self.calls, self.results, strict=True):
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            lines.append(f"(You have called {call.name} with {arguments}. It returned: {result})")
        return "\n".join(lines)
