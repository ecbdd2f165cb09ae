"""What every model on a device does with the sequences that it is sent."""

from abc import ABC, abstractmethod

from rewardsteer.core.lease import CacheLease
from rewardsteer.engine.device import Engine
from rewardsteer.engine.sequence import Sequence
from rewardsteer.errors import ModelError

WEIGHTS_CHANGED = "The model's weights changed during this request: train it between requests, or steer a copy."


class ModelWorker(ABC):
    """Queues sequences, and posts one step at a time to the engine while any are unfinished.

    Only `submit` and `release` may be called from outside the engine's thread.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []
        self._is_stepping = False
        self._is_closed = False
        engine.workers.add(self)

    @property
    @abstractmethod
    def path(self) -> str:
        """How its steps are computed."""

    @abstractmethod
    def step(self) -> None:
        """Advance some of the sequences."""

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue sequences. Each one's `done` says when it has ended."""
        for sequence in sequences:
            sequence.lease.releases.add(self.release)
        self.engine.post(lambda: self._receive(sequences))

    def release(self, lease: CacheLease) -> None:
        """Note that a search has ended."""
        self.engine.rest()

    def abandon(self) -> None:
        """Drop all sequences, because nobody waits for them."""
        for sequence in self._running + self._waiting:
            self._remove(sequence)
        self._is_stepping = False

    def close(self) -> None:
        """Let go of the model, which was dropped or has been loaded again."""
        self._is_closed = True

    def _receive(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences
        if not self._is_stepping:
            self._is_stepping = True
            self.engine.post(self._tick)

    def _tick(self) -> None:
        try:
            if self._is_closed:
                raise ModelError(WEIGHTS_CHANGED)
            for sequence in [sequence for sequence in self._running + self._waiting if sequence.done.cancelled()]:
                self._remove(sequence)
            self.step()
        except Exception as error:  # Say so to everyone who waits, or they would wait for ever.
            self._fail(self._running + self._waiting, error)
        self._is_stepping = bool(self._running or self._waiting)
        if self._is_stepping:
            self.engine.post(self._tick)

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        for sequence in sequences:
            self._remove(sequence)
            sequence.finish(error)

    def _remove(self, sequence: Sequence) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
