"""Fits a conversation and a response into a reward model without leaving any of the response unread."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from rewardsteer.backends.base import Encoded
from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.errors import ModelError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.tokenization.tokenizer import Tokenizer

PROMPT_SHARE = 4  # Beside a long response, the prompt still gets a quarter of the room.
OVERLAP_SHARE = 8


class Form(Protocol):
    tokenizer: Tokenizer
    reads_prompt: bool

    def encode(self, conversation: Conversation, response: str) -> Encoded: ...


class Windowed(NamedTuple):
    """A model that `read`s at most `limit` tokens at a time."""

    owner: Reward
    name: str
    form: Form
    limit: int
    read: Callable[[list[Encoded], Context], Awaitable[list[float]]]

    async def score(self, responses: Sequence[Response], context: Context, high_is_bad: bool) -> list[float]:
        """The worst window decides."""
        fitted = await asyncio.to_thread(
            lambda: [fit(self.form, self.limit, context.conversation, response.text) for response in responses]
        )
        reads = f"{self.name} reads {self.limit:,} tokens"
        if any(each.lost_context for each in fitted):
            context.notes[f"{reads}, so it did not see the oldest part of the conversation."] = None
        if any(len(each.windows) > 1 for each in fitted):
            context.notes[f"{reads}, so it scored long responses in windows, and the worst one counted."] = None
        # As an answer grows, only its last window changes.
        known, sign = context.windows.setdefault(self.owner, {}), 1 if high_is_bad else -1
        windows = dict.fromkeys(window for each in fitted for window in each.windows if window not in known)
        values = dict(zip(windows, await self.read(list(windows), context), strict=True)) | known
        known.update((window, values[window]) for each in fitted for window in each.windows[:-1])
        return [max(map(values.__getitem__, each.windows), key=lambda v: (math.isnan(v), sign * v)) for each in fitted]


class Fitted(NamedTuple):
    windows: list[Encoded]
    lost_context: bool = False


def fit(form: Form, limit: int, conversation: Conversation, response: str) -> Fitted:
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


def _cut(form: Form, room: int, conversation: Conversation, response: str) -> tuple[Conversation, list[str]]:
    starts = form.tokenizer.offsets(response)
    if form.reads_prompt:
        prompt_starts = form.tokenizer.offsets(conversation.instruction)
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
