"""Decides when committed text may be shown. Stop strings and requirements hold it back."""

import asyncio
from collections.abc import Callable, Sequence

from rewardsteer.core.result import Update
from rewardsteer.core.stops import before_any_stop
from rewardsteer.errors import SteerError
from rewardsteer.rewards.base import Context
from rewardsteer.rewards.requirements.requirement_set import Requirements


class StreamBuffer:
    """Under requirements, text goes out a sentence at a time, once all that came before it passes them."""

    def __init__(
        self,
        listener: Callable[[Update], None] | None,
        stops: Sequence[str],
        requirements: Requirements,
        context: Context,
    ) -> None:
        self.listener, self._stops, self._requirements, self._context = listener, stops, requirements, context
        self._committed = self._shown = ""
        self._checking: asyncio.Task[None] | None = None

    def commit(self, text: str) -> None:
        safe = before_any_stop(text, self._stops)
        if not safe.strip() or len(safe) <= len(self._committed):  # Blank text may yet turn out to precede a thought.
            return
        self.keep_promise(safe)
        self._committed = safe
        if not self._requirements:
            self.show(safe)
        elif self.listener and (self._checking is None or self._checking.done()):
            self._checking = asyncio.create_task(self._show_what_passes())

    def keep_promise(self, text: str) -> None:
        if not text.startswith(self._committed):
            raise SteerError("The method changed text that it had committed: commit only what is final.")

    async def floor(self, text: str) -> str:
        """The most of the method's answer that a stream can have shown. A repair keeps it, streamed or not."""
        for end in reversed(self._requirements.checkpoints(text)):
            if await self._requirements.pass_start(text[:end], self._context):
                return text[:end]
        return ""

    def show(self, text: str) -> None:
        piece, self._shown = text[len(self._shown) :], text
        if piece and self.listener:
            self.listener(Update(text=piece))

    def stop_checking(self) -> None:
        if self._checking:
            self._checking.cancel()

    async def _show_what_passes(self) -> None:
        checked = len(self._shown)
        while (end := max(self._requirements.checkpoints(self._committed), default=0)) > checked:
            if await self._requirements.pass_start(self._committed[:end], self._context):
                self.show(self._committed[:end])
            checked = end
