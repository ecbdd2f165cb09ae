"""Tools in our own words, for a model whose chat template has no place for them."""

import json
from collections.abc import Sequence
from dataclasses import replace

from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.core.tools import NO_TOOLS, Tool, ToolStep
from rewardsteer.tokenization.call_format import CallFormat

OWN_FORMAT = CallFormat('<tool_call>\n{"name": "')
CALL_AS_JSON = '{"name": "the tool\'s name", "arguments": {...}}'
OFFER = """You can call these tools:
{tools}

If a tool is needed to answer, reply with nothing but the call, in this form:
<tool_call>
{call}
</tool_call>
Otherwise, and once you have a tool's result, answer the user in plain words."""


def own_openers(tools: Sequence[Tool]) -> list[str]:
    """The texts that show a call to have begun. A model that was not trained on the tag often leaves it out."""
    return [OWN_FORMAT.tag, *(f'{{"name": "{tool.name}"' for tool in tools)]


def in_own_words(conversation: Conversation) -> Conversation:
    """The conversation as plain turns: the tools in the system's, calls in the assistant's, results in the user's."""
    messages = conversation.turns(lambda message: message, _as_messages)
    if tools := conversation.tool_use.tools:
        listed = "\n".join(json.dumps(tool.to_openai()["function"], ensure_ascii=False) for tool in tools)
        system = [messages.pop(0).content] if messages[0].role == "system" else []
        messages.insert(0, Message("system", "\n\n".join([*system, OFFER.format(tools=listed, call=CALL_AS_JSON)])))
    return replace(conversation, messages=tuple(_alternating(messages)), steps=(), tool_use=NO_TOOLS)


def _as_messages(step: ToolStep) -> list[Message]:
    calls = (f"<tool_call>\n{call.as_text()}\n</tool_call>" for call in step.calls)
    results = (f"{call.name} returned:\n{result}" for call, result in zip(step.calls, step.results, strict=True))
    return [Message("assistant", "\n".join([step.text.strip(), *calls]).strip()), Message("user", "\n\n".join(results))]


def _alternating(messages: list[Message]) -> list[Message]:
    """Many templates refuse two turns of the user in a row, as a result and a new question would be."""
    merged: list[Message] = []
    for role, content in messages:
        earlier = [merged.pop().content] if merged and merged[-1].role == role else []
        merged.append(Message(role, "\n\n".join([*earlier, content])))
    return merged
