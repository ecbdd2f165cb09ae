"""An answer in the making. Drafts are immutable and hold no cache handles, so a fork is a copy."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from rewardsteer.backends.chat import Opening
from rewardsteer.conversation import check_text
from rewardsteer.errors import InputError, check_integer, check_number
from rewardsteer.rewards.base import Response
from rewardsteer.work import Odds, Tokens

PAPER_TEMPERATURE = 0.7
MAX_TOKENS, MAX_STOPS = 1_000_000, 64

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 1024
    min_tokens: int = 0
    temperature: float = PAPER_TEMPERATURE
    top_k: int = 40
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    thinking: bool | None = None

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 1, MAX_TOKENS)
        check_integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        check_number("temperature", self.temperature, 0, 100)
        check_integer("top_k", self.top_k, 0, MAX_TOKENS)
        check_number("top_p", self.top_p, 0, 1)
        if len(self.stop) > MAX_STOPS or not all(check_text("A stop string", stop) for stop in self.stop):
            raise InputError(f"stop takes at most {MAX_STOPS} strings, and none may be empty.")
        if not isinstance(self.thinking, bool | None):
            raise InputError(f"thinking must be True or False, not {self.thinking!r}.")

    @property
    def exploring_temperature(self) -> float:
        """For rows that must differ from each other, even when the request is greedy."""
        return self.temperature or PAPER_TEMPERATURE


@dataclass(frozen=True)
class Draft:
    opening: Opening
    sampling: Sampling
    branch: int | str = 0  # names its stream of randomness
    is_answer: bool = True
    tokens: Tokens = ()
    text: str = ""  # the answer alone: with its given start, without thoughts or a stop string
    finish_reason: FinishReason | None = None
    thoughts: str = ""
    in_thought: bool = False
    odds: tuple[Odds | None, ...] = ()  # of the leading tokens, where they were asked for

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def response(self) -> Response:
        return Response(self.text, self.finished)

    def fork(self, branch: int | str, temperature: float | None = None) -> Self:
        """The same text, to be continued with other randomness."""
        sampling = self.sampling if temperature is None else replace(self.sampling, temperature=temperature)
        return replace(self, branch=branch, sampling=sampling)

    def with_text_of(self, donor: Self) -> Self:
        """The donor's text under this draft's own instruction and randomness."""
        return replace(donor, opening=self.opening, sampling=self.sampling, branch=self.branch)
