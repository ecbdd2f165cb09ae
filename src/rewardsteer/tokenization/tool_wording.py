"""Tools in our own words, for a model whose chat template has no place for them."""

import json
from collections.abc import Sequence
from dataclasses import replace

from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.core.tools import Tool
from rewardsteer.tokenization.call_format import CallFormat

OWN_FORMAT = CallFormat('<tool_call>\n{"name": "')
CALL_AS_JSON = '{"name": "...", "arguments": {...}}'
OFFER = """You can call these tools:
{tools}

If a tool is needed to answer, reply with nothing but the call, in this form:
<tool_call>
{call}
</tool_call>
Otherwise, and once you have a tool's result, answer the user in plain words."""
USE_RESULTS = "Tell me the answer, based on what was returned."  # Without it, a small model says that it cannot know.


def own_openers(tools: Sequence[Tool]) -> list[str]:
    """The texts that show a call to have begun. A model that was not trained on the tag often leaves it out."""
    return [OWN_FORMAT.tag, *(f'{{"name": "{tool.name}"' for tool in tools)]


def in_own_words(conversation: Conversation) -> Conversation:
    """The conversation as plain turns, with the tools in the system's and their results in the user's.

    Shown its earlier calls as turns of its own, a small model only repeats them.
    """
    plain = conversation.without_tools()
    if not (tools := conversation.tool_use.tools):
        return plain.with_instruction(f"{plain.instruction}\n\n{USE_RESULTS}") if conversation.last_steps else plain
    messages = list(plain.messages)
    listed = "\n".join(json.dumps(tool.to_openai()["function"], ensure_ascii=False) for tool in tools)
    system = [messages.pop(0).content] if messages[0].role == "system" else []
    offer = Message("system", "\n\n".join([*system, OFFER.format(tools=listed, call=CALL_AS_JSON)]))
    return replace(plain, messages=(offer, *messages))
