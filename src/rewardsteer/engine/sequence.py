"""One sequence's work, from submission to its result."""

from array import array
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from rewardsteer.core.decoding import Decoding, Logprobs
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

    @property
    def tip(self) -> int:
        return self.path[-1] if self.path else ROOT

    @property
    def uncached(self) -> int:
        return len(self.tokens) - len(self.path)

    @property
    def to_generate(self) -> int:
        return self.decoding.max_new - len(self.generated) if self.decoding else 0

    def append(self, token: int) -> bool:
        """Take the next token, and say whether it is the last."""
        assert self.decoding is not None
        self.tokens.append(token)
        self.generated.append(token)
        if self.on_token:
            self.on_token(self)
        return self.stopped or self.decoding.ends_with(len(self.generated), token)

    def finish(self, error: BaseException | None = None) -> None:
        needed = len(self.tokens) - bool(self.generated)
        self.usage.computed += self.computed
        self.usage.reused += max(0, needed - self.computed)
        with suppress(InvalidStateError):  # cancelled meanwhile
            if error is None:
                self.done.set_result(None)
            else:
                self.done.set_exception(error)
