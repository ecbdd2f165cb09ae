"""One sequence's work, from submission to its result."""

from array import array
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from rewardsteer.core.decoding import Decoding, Logprobs
from rewardsteer.core.filter_stack import FilterStack
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.engine.prefix_tree import ROOT


@dataclass(eq=False)
class Sequence:
    """With `decoding`, continue `tokens`. Without, read the model's `logits` after the last of them."""

    tokens: list[int]
    lease: CacheLease
    usage: Usage
    decoding: Decoding | None = None
    on_token: Callable[["Sequence"], None] | None = None
    token_types: list[int] = field(default_factory=list)  # for encoders that read pairs
    stopped: bool = False  # Any thread may set this, to end the sequence with what it has.

    generated: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    logits: list[float] = field(default_factory=list)
    done: Future[None] = field(default_factory=Future)

    path: "array[int]" = field(default_factory=lambda: array("i"))  # the slots of its cached tokens
    computed: int = 0
    preempted: bool = False
    _unread: int = 0  # how many of its last tokens no step has taken in

    @cached_property
    def filters(self) -> FilterStack | None:
        """The state of its token filters, if it has any. It is built on the engine's thread, at the first token."""
        if not (self.decoding and self.decoding.filters):
            return None
        return FilterStack(self.decoding, tuple(self.tokens))

    @property
    def tip(self) -> int:
        """The slot of its last cached token."""
        return self.path[-1] if self.path else ROOT

    @property
    def uncached(self) -> int:
        """How many of its tokens have no slot yet."""
        return len(self.tokens) - len(self.path)

    @property
    def to_generate(self) -> int:
        """The most tokens that it may still add."""
        return self.decoding.max_new - len(self.generated) if self.decoding else 0

    def append(self, token: int) -> bool:
        """Take the next token, and say whether it is the last."""
        assert self.decoding is not None
        if self.filters:
            self.filters.append(token)
        self._unread = 1
        self.tokens.append(token)
        self.generated.append(token)
        if self.on_token:
            self.on_token(self)
        waits = self.filters is not None and self.filters.waits
        return self.stopped or waits or self.decoding.ends_with(len(self.generated), token)

    def append_forced(self) -> bool:
        """Take the tokens that its filters force, for the next step to read together, and say whether it has ended."""
        has_ended = False
        before = len(self.generated)
        while not has_ended and self.filters and (pick := self.filters.decide()):
            if pick.logprobs:
                self.logprobs.append(pick.logprobs)
            has_ended = self.append(pick.token)
        self._unread = 1 + len(self.generated) - before
        return has_ended

    def finish(self, error: BaseException | None = None) -> None:
        """Count its tokens, and wake whoever waits for it."""
        needed = len(self.tokens) - self._unread
        self.usage.computed += self.computed
        self.usage.reused += max(0, needed - self.computed)
        with suppress(InvalidStateError):  # cancelled meanwhile
            if error is None:
                self.done.set_result(None)
            else:
                self.done.set_exception(error)
