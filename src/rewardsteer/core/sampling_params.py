"""How the tokens of an answer are drawn, and where it ends."""

from dataclasses import dataclass

from rewardsteer.core.conversation import check_text
from rewardsteer.errors import InputError, check_integer, check_number

PAPER_TEMPERATURE = 0.7

MAX_TOKENS, MAX_STOPS = 1_000_000, 64


@dataclass(frozen=True)
class SamplingParams:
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
