"""Penalties on tokens that have come before."""

from array import array
from dataclasses import dataclass

from rewardsteer.core.token_filter import FilterState, Penalty, TokenFilter
from rewardsteer.core.tokens import Tokens


@dataclass(frozen=True)
class Penalties(TokenFilter):
    """`repetition` is transformers' rule, and counts the prompt. The others are OpenAI's, and count the answer."""

    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0

    def filters(self) -> tuple[TokenFilter, ...]:
        """Itself, unless it changes nothing."""
        return () if self == Penalties() else (self,)

    def start(self, prompt: Tokens, answer: Tokens) -> FilterState:
        """The counts of the tokens so far."""
        state = _Counts(self, prompt if self.repetition != 1 else ())
        for token in answer:
            state.append(token)
        return state


class _Counts(FilterState):
    """Kept in arrays, which reach the device without a pass through Python at each step."""

    def __init__(self, penalties: Penalties, prompt: Tokens) -> None:
        self._penalties = penalties
        self._tokens = array("q", dict.fromkeys(prompt))
        self._places = {token: place for place, token in enumerate(self._tokens)}
        self._offsets = array("f", [0.0]) * len(self._tokens)
        self._answered: set[int] = set()

    def penalty(self) -> Penalty:
        return Penalty(self._tokens, self._penalties.repetition, self._offsets)

    def append(self, token: int) -> None:
        if token not in self._places:
            self._places[token] = len(self._tokens)
            self._tokens.append(token)
            self._offsets.append(0.0)
        presence = 0.0 if token in self._answered else self._penalties.presence
        self._offsets[self._places[token]] += self._penalties.frequency + presence
        self._answered.add(token)
