"""Fits a conversation and a response into a reward model without leaving any of the response unread."""

import asyncio
import math
import statistics
import threading
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple, Protocol

from rewardsteer.backends.base import Encoded
from rewardsteer.core.conversation import Conversation
from rewardsteer.errors import ModelError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.tokenization.tokenizer import Tokenizer

PROMPT_SHARE = 4  # Beside a long response, the prompt still gets a quarter of the room.
OVERLAP_SHARE = 8
LEAST_ROOM = 16  # tokens that a format must leave for the texts
CHARACTERS_PER_TOKEN = 5  # for a first guess at how many turns fit


class Form(Protocol):
    """A way to write a conversation and a response as a model's input."""

    tokenizer: Tokenizer
    reads_prompt: bool

    def encode(self, conversation: Conversation, response: str) -> Encoded:
        """The model's input, however long."""


class Fitted(NamedTuple):
    """The inputs that together hold a whole response, and whether some of the conversation was left out."""

    windows: list[Encoded]
    lost_context: bool = False


class Windowed(NamedTuple):
    """A model that `read`s at most `limit` tokens at a time."""

    owner: Reward
    name: str
    form: Form
    limit: int
    read: Callable[[list[Encoded], Context], Awaitable[list[float]]]

    async def worst(self, responses: Sequence[Response], context: Context, high_is_bad: bool) -> list[float]:
        """The score of each response's worst window."""
        sign = 1 if high_is_bad else -1
        scores = await self._by_window(responses, context, "the worst one")
        return [max(own, key=lambda score: (math.isnan(score), sign * score)) for own in scores]

    async def mean(self, responses: Sequence[Response], context: Context) -> list[float]:
        """The mean score of each response's windows."""
        return [statistics.fmean(own) for own in await self._by_window(responses, context, "their mean")]

    async def _by_window(self, responses: Sequence[Response], context: Context, counted: str) -> list[list[float]]:
        fitted = await self._fit_all(responses, context.conversation)
        self._note_cuts(fitted, context, counted)
        known = context.windows.setdefault(self.owner, {})
        new = list(dict.fromkeys(window for each in fitted for window in each.windows if window not in known))
        fresh = dict(zip(new, await self.read(new, context), strict=True))
        scores = [[fresh[window] if window in fresh else known[window] for window in each.windows] for each in fitted]
        for each, own in zip(fitted, scores, strict=True):  # As an answer grows, only its last window changes.
            known.update(zip(each.windows[:-1], own[:-1], strict=True))
        return scores

    async def _fit_all(self, responses: Sequence[Response], conversation: Conversation) -> list[Fitted]:
        form = _Stoppable(self.form)
        try:
            return await asyncio.to_thread(
                lambda: [fit(form, self.limit, conversation, response.text) for response in responses]
            )
        finally:
            form.stopped.set()

    def _note_cuts(self, fitted: list[Fitted], context: Context, counted: str) -> None:
        reads = f"{self.name} reads {self.limit:,} tokens"
        if any(each.lost_context for each in fitted):
            context.notes[f"{reads}, so it did not see the oldest part of the conversation."] = None
        if any(len(each.windows) > 1 for each in fitted):
            context.notes[f"{reads}, so it scored long responses in windows, and {counted} counted."] = None


class _Stoppable:
    """A form that ends the work of its thread once `stopped`, since a thread cannot be cancelled from outside."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self.tokenizer = form.tokenizer
        self.reads_prompt = form.reads_prompt
        self.stopped = threading.Event()

    def encode(self, conversation: Conversation, response: str) -> Encoded:
        if self.stopped.is_set():
            raise asyncio.CancelledError
        return self._form.encode(conversation, response)


def fit(form: Form, limit: int, conversation: Conversation, response: str) -> Fitted:
    """Drop the oldest turns, then the start of the last one, and then read the response in overlapping windows."""
    kept, whole = _newest_turns(form, limit, conversation, response)
    if len(whole.tokens) <= limit:
        return Fitted([whole], kept != conversation)

    room = limit - len(form.encode(kept.with_instruction(""), "").tokens)
    while room >= PROMPT_SHARE:
        shortened, pieces = _cut(form, room, kept, response)
        windows = [form.encode(shortened, piece) for piece in pieces]
        excess = max(len(window.tokens) for window in windows) - limit
        if excess <= 0:
            return Fitted(windows, shortened != conversation)
        room -= excess  # Text that is cut can come out as more tokens.
    raise ModelError(f"The reward model reads {limit} tokens, which its format alone fills: choose a shorter format.")


def _newest_turns(form: Form, limit: int, conversation: Conversation, response: str) -> tuple[Conversation, Encoded]:
    """The most of the conversation that fits beside the response, or else its last turn, and their encoding.

    What is kept starts with a user's turn, since templates insist on alternation. The system turn is the last to go.
    """
    messages = conversation.messages
    if not form.reads_prompt or len(messages) == 1:
        return conversation, form.encode(conversation, response)
    system = messages[:1] if messages[0].role == "system" else ()
    later = (at for at in range(len(messages) - 1, len(system), -1) if messages[at].role == "user")
    starts = [*later, len(system)]

    @cache
    def attempt(exchanges: int) -> tuple[Conversation, Encoded]:
        kept = replace(
            conversation, messages=system + messages[starts[exchanges - 1] :] if exchanges else messages[-1:]
        )
        return kept, form.encode(kept, response)

    sizes = list(accumulate(len(message.content) + 1 for message in reversed(messages)))
    guess = sum(sizes[len(messages) - 1 - start] <= limit * CHARACTERS_PER_TOKEN for start in starts)
    return attempt(_largest(lambda exchanges: len(attempt(exchanges)[1].tokens) <= limit, guess, len(starts)))


def _largest(fits: Callable[[int], bool], guess: int, most: int) -> int:
    """The largest count up to `most` that fits, or 0. It tries nothing far above the answer or the `guess`."""
    low = 0
    high = max(guess, 1)
    while fits(high):
        if high == most:
            return most
        low = high
        high = min(2 * high, most)
    return bisect_left(range(high), True, low + 1, key=lambda count: not fits(count)) - 1


def _cut(form: Form, room: int, conversation: Conversation, response: str) -> tuple[Conversation, list[str]]:
    """The conversation with the end of its last turn, and pieces of the response that each fit in `room` beside it."""
    starts = form.tokenizer.offsets(response)
    if form.reads_prompt:
        prompt_starts = form.tokenizer.offsets(conversation.instruction)
        keep = max(room - len(starts), room // PROMPT_SHARE)
        if len(prompt_starts) > keep:
            conversation = conversation.with_instruction(conversation.instruction[prompt_starts[-keep] :])
        room -= min(keep, len(prompt_starts))
    return conversation, overlapping(response, starts, room)


def overlapping(text: str, starts: list[int], room: int) -> list[str]:
    """`text`, whose tokens begin at `starts`, in overlapping pieces of `room` tokens."""
    if len(starts) <= room:
        return [text]
    edges = [0, *starts[1:], len(text)]
    # The last piece is a full one too: a scrap of text would score at random.
    firsts = [*range(0, len(starts) - room, room - room // OVERLAP_SHARE), len(starts) - room]
    return [text[edges[first] : edges[first + room]] for first in firsts]
