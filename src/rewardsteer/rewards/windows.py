"""Fits a conversation and a response into a reward model without leaving any of the response unread."""

from dataclasses import replace
from typing import NamedTuple

from rewardsteer.backends.base import Encoded
from rewardsteer.conversation import Conversation, Message
from rewardsteer.errors import ModelError
from rewardsteer.rewards.formats import Format

PROMPT_SHARE = 4  # Beside a long response, the prompt still gets a quarter of the room.
OVERLAP_SHARE = 8


class Fitted(NamedTuple):
    windows: list[Encoded]
    lost_context: bool = False


def fit(form: Format, limit: int, conversation: Conversation, response: str) -> Fitted:
    """Drop the oldest turns, then the start of the last one, and then read the response in overlapping windows."""
    kept = conversation
    while len((whole := form.encode(kept, response)).tokens) > limit and form.reads_prompt and len(kept.messages) > 1:
        kept = _without_oldest(kept)
    if len(whole.tokens) <= limit:
        return Fitted([whole], kept is not conversation)

    room = limit - len(form.encode(kept.with_instruction(""), "").tokens)
    while room >= PROMPT_SHARE:
        shortened, pieces = _cut(form, room, kept, response)
        windows = [form.encode(shortened, piece) for piece in pieces]
        excess = max(len(window.tokens) for window in windows) - limit
        if excess <= 0:
            return Fitted(windows, shortened != conversation)
        room -= excess  # Text that is cut can come out as more tokens.
    raise ModelError(f"The reward model reads {limit} tokens, which its format alone fills: choose a shorter format.")


def _without_oldest(conversation: Conversation) -> Conversation:
    """Turns go up to the next user turn, since templates insist on alternation. The system turn goes last."""
    system: tuple[Message, ...] = conversation.messages[:1] if conversation.messages[0].role == "system" else ()
    turns = conversation.messages[len(system) :]
    later = next((index for index, turn in enumerate(turns) if index and turn.role == "user"), None)
    return replace(conversation, messages=turns if later is None else system + turns[later:])


def _cut(form: Format, room: int, conversation: Conversation, response: str) -> tuple[Conversation, list[str]]:
    starts = form.codec.offsets(response)
    if form.reads_prompt:
        prompt_starts = form.codec.offsets(conversation.instruction)
        keep = max(room - len(starts), room // PROMPT_SHARE)
        if len(prompt_starts) > keep:
            conversation = conversation.with_instruction(conversation.instruction[prompt_starts[-keep] :])
        room -= min(keep, len(prompt_starts))
    if len(starts) <= room:
        return conversation, [response]
    edges = [0, *starts[1:], len(response)]
    # The last window is a full one too: a scrap of text would score at random.
    firsts = [*range(0, len(starts) - room, room - room // OVERLAP_SHARE), len(starts) - room]
    return conversation, [response[edges[first] : edges[first + room]] for first in firsts]
