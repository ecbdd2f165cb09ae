"""What the user asked, in one immutable form."""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

from rewardsteer.core.tools import NO_TOOLS, ToolCall, ToolStep, ToolUse
from rewardsteer.errors import InputError

T = TypeVar("T")
Prompt = str | Sequence[Mapping[str, Any]]

ROLES = ("system", "user", "assistant", "tool")
MAX_CHARACTERS = 4_000_000
TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Message(NamedTuple):
    """One turn of a chat."""

    role: str
    content: str


@dataclass(frozen=True)
class Conversation:
    """Messages that end with the user's turn, and the given start of the answer, if any.

    Only the policy knows of tools, so only `for_policy` has `steps` and `tool_use`. For every other reader, `parse`
    writes earlier calls and their results into the user's turn that led to them.
    """

    messages: tuple[Message, ...]
    prefill: str = ""
    given_as_text: bool = False
    raw: bool = False  # The policy continues the text itself, without its chat template.
    steps: tuple[ToolStep, ...] = ()
    tool_use: ToolUse = NO_TOOLS
    with_tools: "Conversation | None" = field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, prompt: Prompt, system: str | None = None, tool_use: ToolUse = NO_TOOLS) -> Self:
        """The checked form of a user's prompt. A last assistant turn becomes the start of the answer."""
        messages, steps = _read_turns(prompt, system)
        prefill = messages.pop().content if messages and messages[-1].role == "assistant" else ""
        if not messages or messages[-1].role != "user":
            raise InputError(
                "The messages must end with a user turn or a tool's result, or with one assistant turn to continue."
            )
        if not messages[-1].content.strip():
            raise InputError("The prompt is empty: give the model something to answer.")
        if prefill and tool_use.is_required:
            raise InputError("A given start of the answer cannot lead to a required tool call: remove one of them.")
        whole = cls(tuple(messages), prefill, isinstance(prompt, str), steps=steps, tool_use=tool_use)
        return replace(whole.without_tools(), with_tools=whole) if steps or tool_use.tools else whole

    @property
    def for_policy(self) -> "Conversation":
        """The conversation as the policy reads it, with its tools and with calls as turns of their own."""
        return self.with_tools or self

    @property
    def instruction(self) -> str:
        """The last user turn."""
        return self.messages[-1].content

    @property
    def last_steps(self) -> list[ToolStep]:
        """The tool steps since the last user turn."""
        return [step for step in self.steps if step.after == len(self.messages)]

    @property
    def prompt(self) -> str | list[dict[str, Any]]:
        """The prompt in the form that the user gave it."""
        return self.instruction if self.given_as_text else self.for_policy.turns(Message._asdict, ToolStep.to_openai)

    def turns(self, of_message: Callable[[Message], T], of_step: Callable[[ToolStep], Sequence[T]]) -> list[T]:
        """The messages and tool steps in their order, each converted by its function."""
        groups = [[], *([of_message(message)] for message in self.messages)]
        for step in self.steps:
            groups[step.after] += of_step(step)
        return [turn for group in groups for turn in group]

    def without_tools(self) -> Self:
        """The conversation with no tools on offer, and with each step written into the turn that led to it."""
        parts = [[message.content] for message in self.messages]
        for step in self.steps:
            parts[max(0, step.after - 1)].append(step.as_text())
        messages = (Message(each.role, "\n\n".join(own)) for each, own in zip(self.messages, parts, strict=True))
        return replace(self, messages=tuple(messages), steps=(), tool_use=NO_TOOLS)

    def with_instruction(self, instruction: str) -> Self:
        """The same conversation with another last user turn."""
        return replace(self, messages=(*self.messages[:-1], Message("user", instruction)), with_tools=None)

    def transcript(self) -> str:
        """The messages as plain text, for models that have no chat template."""
        if all(message.role != "assistant" for message in self.messages):
            return "\n\n".join(message.content for message in self.messages)
        return "\n\n".join(f"{message.role.title()}: {message.content}" for message in self.messages)


def check_text(name: str, text: object) -> str:
    """`text`, if it is valid Unicode within the length limit. The error calls it `name`."""
    if not isinstance(text, str):
        raise InputError(f"{name} must be text, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} has {len(text):,} characters: shorten it to at most {MAX_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode at character {error.start}: save it as UTF-8.") from None
    return text


def check_object(name: str, value: object) -> dict[str, Any]:
    """A copy of `value`, if it is a dict that JSON can hold. The error calls it `name`."""
    if isinstance(value, dict):
        with suppress(TypeError, ValueError, RecursionError):
            return dict(json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()))
    raise InputError(f"{name} must be a JSON object.")


def check_tool_name(where: str, name: object) -> str:
    """`name`, if a tool may have it."""
    if not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
        raise InputError(f"The name in {where} must be 1 to 128 letters, digits and _ . : -, not {name!r:.60}.")
    return name


class _Turn(NamedTuple):
    number: int
    message: Message
    calls: tuple[ToolCall, ...] = ()
    answers: object = None  # the id of the call whose result it is


def _read_turns(prompt: Prompt, system: str | None) -> tuple[list[Message], tuple[ToolStep, ...]]:
    turns = deque(_each_turn(prompt))
    messages: list[Message] = []
    steps: list[ToolStep] = []
    if system is not None:
        if turns and turns[0].message.role == "system":
            raise InputError("The messages already have a system turn: remove it, or leave out `system`.")
        messages.append(Message("system", check_text("system", system)))
    while turns:
        turn = turns.popleft()
        if turn.message.role == "tool":
            raise InputError(f"Message {turn.number} is a tool's result, but it answers no call: add the call.")
        if turn.calls:
            said = [messages.pop().content] if messages and messages[-1].role == "assistant" else []
            text = "\n\n".join(filter(None, [*said, turn.message.content]))
            steps.append(ToolStep(len(messages), text, turn.calls, _take_results(turn, turns)))
        else:
            messages.append(turn.message)
    return messages, tuple(steps)


def _take_results(asking: _Turn, following: deque[_Turn]) -> tuple[str, ...]:
    """A result for each call: the one with its id, or else the next."""
    results: list[_Turn] = []
    while following and following[0].message.role == "tool" and len(results) < len(asking.calls):
        results.append(following.popleft())
    if len(results) < len(asking.calls):
        raise InputError(f'Message {asking.number} calls a tool: follow it with a "tool" message for each call.')
    places = {call.id: place for place, call in enumerate(asking.calls)}
    if all(isinstance(each.answers, str) and each.answers in places for each in results):
        results.sort(key=lambda each: places[str(each.answers)])
    return tuple(each.message.content for each in results)


def _each_turn(prompt: Prompt) -> list[_Turn]:
    if isinstance(prompt, str):
        return [_Turn(1, Message("user", check_text("The prompt", prompt)))]
    if not isinstance(prompt, Sequence):
        raise InputError(f"The prompt must be text or a list of chat messages, not {type(prompt).__name__}.")
    return [_read_turn(number, message) for number, message in enumerate(prompt, 1)]


def _read_turn(number: int, given: object) -> _Turn:
    if not isinstance(given, Mapping) or "role" not in given or not ("content" in given or given.get("tool_calls")):
        raise InputError(f'Message {number} must look like {{"role": "user", "content": "..."}}.')
    if given["role"] not in ROLES:
        raise InputError(f"Message {number} has the role {given['role']!r}: use one of {', '.join(ROLES)}.")
    listed = given.get("tool_calls") or [] if given["role"] == "assistant" else []
    calls = tuple(_read_call(number, call) for call in (listed if isinstance(listed, list | tuple) else [None]))
    content = "" if calls and given.get("content") is None else given.get("content")
    message = Message(given["role"], check_text(f"The content of message {number}", content))
    return _Turn(number, message, calls, given.get("tool_call_id"))


def _read_call(number: int, given: object) -> ToolCall:
    """Its arguments may be an object, or JSON text as in OpenAI's replies."""
    function = given.get("function") if isinstance(given, Mapping) else None
    if not (isinstance(given, Mapping) and isinstance(function, Mapping)):
        shape = '[{"id": ..., "function": {"name": ..., "arguments": ...}}]'
        raise InputError(f"The tool_calls of message {number} must look like {shape}.")
    arguments = function.get("arguments") or {}
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return ToolCall(
        check_text(f"The id of a call in message {number}", given.get("id") or ""),
        check_tool_name(f"a call of message {number}", function.get("name")),
        check_object(f"The arguments of a call in message {number}", arguments),
    )
