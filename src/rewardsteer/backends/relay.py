"""Shows rows' new tokens to their `watch` callbacks."""

import asyncio
from collections.abc import Callable

from rewardsteer.core.tokens import Tokens
from rewardsteer.engine.sequence import Sequence


class Relay:
    """Calls the watchers of one batch of rows on the event loop, so that the engine never waits for a tokenizer.

    At most one look is pending at a time, however many rows and tokens there are. A loop that has fallen behind thus
    shows a watcher several tokens at once, and has no backlog for other requests to wait behind.
    """

    def __init__(self, sequences: list[Sequence], watchers: list[Callable[[Tokens], bool] | None]) -> None:
        self.error: Exception | None = None  # what a watcher raised
        self._loop = asyncio.get_running_loop()
        self._sequences = sequences
        self._watchers = {sequence: watch for sequence, watch in zip(sequences, watchers, strict=True) if watch}
        self._seen = dict.fromkeys(self._watchers, 0)
        self._is_pending = False
        for sequence in self._watchers:
            sequence.on_token = self._on_token

    def close(self) -> None:
        """Call no watcher again."""
        for sequence in self._watchers:
            sequence.on_token = None
        self._watchers = {}

    def _on_token(self, _: Sequence) -> None:
        if not self._is_pending:
            self._is_pending = True
            try:
                self._loop.call_soon_threadsafe(self._look)
            except RuntimeError:  # The caller has closed its loop, which must not fail the step for everyone else.
                self._stop_all()

    def _look(self) -> None:
        self._is_pending = False
        try:
            for sequence, watch in self._watchers.items():
                if not sequence.stopped and len(sequence.generated) > self._seen[sequence]:
                    tokens = tuple(sequence.generated)
                    self._seen[sequence] = len(tokens)
                    sequence.stopped = watch(tokens)
        except Exception as error:
            self.error = error
            self._stop_all()

    def _stop_all(self) -> None:
        for sequence in self._sequences:
            sequence.stopped = True
