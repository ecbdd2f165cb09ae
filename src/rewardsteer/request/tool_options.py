"""Checks the options `tools`, `tool_choice` and `parallel_tool_calls`, which have OpenAI's shapes."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache

from rewardsteer.core.conversation import check_object, check_text, check_tool_name
from rewardsteer.core.tools import NO_TOOLS, Tool, ToolUse
from rewardsteer.errors import InputError
from rewardsteer.rewards.requirements.structure.json_validation import check_schema

MAX_TOOLS = 512
CHOICES = ("auto", "none", "required")
_TOOL_SHAPE = '{"type": "function", "function": {"name": ..., "parameters": ...}}'


def parse_tool_use(tools: object, choice: object, parallel: object) -> ToolUse:
    """The checked form of the three options. None is each one's default."""
    offered = _read_tools(() if tools is None else tools)
    if not isinstance(parallel, bool | None):
        raise InputError(f"parallel_tool_calls must be True or False, not {parallel!r:.60}.")
    only = None if choice is None or choice in CHOICES else _chosen(choice, offered)
    if choice == "required" and not offered:
        raise InputError('tool_choice is "required", but there are no tools: pass some.')
    if choice == "none" or not offered:
        return NO_TOOLS
    return ToolUse(offered, choice == "required" or only is not None, only, parallel is not False and only is None)


def _read_tools(given: object) -> tuple[Tool, ...]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise InputError(f"tools must be a list, with each item like {_TOOL_SHAPE}.")
    if len(given) > MAX_TOOLS:
        raise InputError(f"A request takes at most {MAX_TOOLS} tools, not {len(given):,}.")
    tools: dict[str, Tool] = {}
    for number, each in enumerate(given, 1):
        tool = _read_tool(each, f"tool {number}")
        if tools.setdefault(tool.name, tool) != tool:
            raise InputError(f"Two tools are named {tool.name}: rename one.")
    return tuple(tools.values())


def _read_tool(given: object, where: str) -> Tool:
    function = given.get("function") if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f"{where.capitalize()} must look like {_TOOL_SHAPE}.")
    name = check_tool_name(where, function.get("name"))
    description = check_text(f"The description of {name}", function.get("description") or "")
    parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    schema = {"type": "object", **check_object(f"The parameters of {name}", parameters)}
    if schema["type"] != "object":
        raise InputError(f'The parameters of {name} must have the type "object", not {schema["type"]!r:.60}.')
    _check_parameters(name, source := json.dumps(schema, ensure_ascii=False))
    return Tool(name, description, source)


@lru_cache(1024)
def _check_parameters(name: str, source: str) -> None:
    """A client sends the same tools with every turn, and each check takes milliseconds."""
    try:
        check_schema(json.loads(source))
    except (InputError, RecursionError) as error:
        raise InputError(f"The parameters of {name} cannot be used. {error}") from None


def _chosen(choice: object, tools: tuple[Tool, ...]) -> str:
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping):
        named = '{"type": "function", "function": {"name": ...}}'
        raise InputError(f"tool_choice must be {', '.join(CHOICES)} or {named}, not {choice!r:.60}.")
    name = check_tool_name("tool_choice", function.get("name"))
    if all(tool.name != name for tool in tools):
        raise InputError(f"tool_choice names {name}, which is not among the tools: add it.")
    return name
