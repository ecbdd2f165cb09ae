"""Decides when committed text may be shown. Stop strings and requirements hold it back."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from rewardsteer.core.prose import line_ends, sentence_ends
from rewardsteer.core.result import Update
from rewardsteer.core.stops import before_any_stop
from rewardsteer.core.tokens import common_prefix_length
from rewardsteer.errors import SteerError
from rewardsteer.rewards.base import Context
from rewardsteer.rewards.requirements.requirement_set import Requirements


class StreamBuffer:
    """The committed text of one answer, and the part of it that the listener has been shown.

    Under requirements, text goes out up to a *checkpoint*, the end of a sentence or line, once all before it passes
    them. The *floor* is the most that can have gone out. It depends on the committed text alone, and a repair keeps
    it, so an answer is the same whether it is streamed or not.
    """

    def __init__(
        self,
        listener: Callable[[Update], None] | None,
        stops: Sequence[str],
        requirements: Requirements,
        context: Context,
    ) -> None:
        self.listener = listener
        self._stops = stops
        self._requirements = requirements
        self._context = context
        self._committed = ""
        self._shown = ""
        self._checked = 0  # the last checkpoint that has been tried for showing
        self._rewound_checkpoints: set[int] = set()  # What follows them has changed, so they may not look like any.
        self._checking: asyncio.Task[None] | None = None

    def commit(self, text: str) -> None:
        """Take a longer start of the answer, and show what may be shown of it."""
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
        """Raise unless `text` starts with all that has been committed."""
        if not text.startswith(self._committed):
            raise SteerError("The method changed text that it had committed: commit only what is final.")

    async def floor(self) -> int:
        """How many characters can have been shown. Nothing more is shown until the next commit."""
        self.stop_checking()
        if not self._requirements:
            return len(self._committed)
        for end in self._checkpoints():
            if await self._requirements.pass_start(self._committed[:end], self._context):
                return end
        return 0

    def floor_bound(self) -> int:
        """At least the floor, found without asking any model. Nothing more is shown until the next commit."""
        self.stop_checking()
        return next(self._checkpoints(), 0)

    def rewind(self, text: str) -> None:
        """Take back whatever was committed that `text` does not start with. `text` must reach the floor."""
        self.stop_checking()
        length = common_prefix_length(text, self._committed)
        self._rewound_checkpoints = {end for end in self._ends() if end <= length}
        self._committed = self._committed[:length]
        self._checked = min(self._checked, length)

    def show(self, text: str) -> None:
        """Give the listener what it has not yet seen of `text`."""
        piece = text[len(self._shown) :]
        self._shown = text
        if piece and self.listener:
            self.listener(Update(text=piece))

    def stop_checking(self) -> None:
        """Cancel the check that is under way."""
        if self._checking:
            self._checking.cancel()
            self._checking = None

    def _ends(self, after: int = 0) -> set[int]:
        found = {*sentence_ends(self._committed, after), *line_ends(self._committed, after)}
        return {end for end in found | self._rewound_checkpoints if end > after}

    def _checkpoints(self, after: int = 0) -> Iterator[int]:
        """Those that the quick checks let through, last first."""
        return (
            end for end in sorted(self._ends(after), reverse=True) if self._requirements.may_show(self._committed[:end])
        )

    async def _show_what_passes(self) -> None:
        while ends := self._ends(self._checked):
            end = next(self._checkpoints(self._checked), None)
            start = self._committed[:end]
            if end is not None and await self._requirements.pass_start(start, self._context):
                self.show(start)
            self._checked = max(ends)
