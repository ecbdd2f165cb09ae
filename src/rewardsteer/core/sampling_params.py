"""How the tokens of an answer are drawn, and where it ends."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from rewardsteer.core.conversation import check_text
from rewardsteer.core.settings import Help
from rewardsteer.errors import InputError, check_integer, check_number

PAPER_TEMPERATURE = 0.7

MAX_TOKENS = 1_000_000
MAX_STOPS = 64
MAX_TEMPLATE_KWARGS = 100_000  # characters, as JSON


@dataclass(frozen=True)
class SamplingParams:
    """The sampling options. Each field is also a flag, a key in TOML, a column of a batch and a field of the server."""

    max_tokens: Annotated[int, Help("N", "end the answer after this many tokens (default: 1024)")] = 1024
    min_tokens: Annotated[int, Help("N", "forbid the end token before this many")] = 0
    temperature: Annotated[float, Help("T", "0 is greedy (default: the method's)")] = PAPER_TEMPERATURE
    top_k: Annotated[int, Help("K", "draw from the likeliest K tokens; 0 keeps all (default: 40)")] = 40
    top_p: Annotated[float, Help("P", "draw from the likeliest tokens that add up to P (default: 1)")] = 1.0
    repetition_penalty: Annotated[float, Help("X", "above 1, repeated tokens are less likely (default: 1)")] = 1.0
    frequency_penalty: Annotated[float, Help("X", "taken off a token's logit for each use (default: 0)")] = 0.0
    presence_penalty: Annotated[float, Help("X", "taken off a token's logit once it is used (default: 0)")] = 0.0
    stop: Annotated[tuple[str, ...], Help("TEXT", "end the answer before this; repeatable")] = ()
    thinking: Annotated[bool | None, Help("", "let a reasoning model think (default: its template's)")] = None
    thinking_budget: Annotated[int | None, Help("N", "close a thought after this many tokens")] = None
    chat_template_kwargs: Annotated[dict[str, Any] | None, Help("JSON", "variables for the chat template")] = None

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 1, MAX_TOKENS)
        check_integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        check_number("temperature", self.temperature, 0, 100)
        check_integer("top_k", self.top_k, 0, MAX_TOKENS)
        check_number("top_p", self.top_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.1, 10)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        if len(self.stop) > MAX_STOPS or not all(check_text("A stop string", stop) for stop in self.stop):
            raise InputError(f"stop takes at most {MAX_STOPS} strings, and none may be empty.")
        if not isinstance(self.thinking, bool | None):
            raise InputError(f"thinking must be True or False, not {self.thinking!r}.")
        if self.thinking_budget is not None:
            check_integer("thinking_budget", self.thinking_budget, 0, MAX_TOKENS)
        if self.chat_template_kwargs is not None:
            _check_template_kwargs(self.chat_template_kwargs)

    @property
    def exploring_temperature(self) -> float:
        """The temperature for rows that must differ from each other, even when the request is greedy."""
        return self.temperature or PAPER_TEMPERATURE


def _check_template_kwargs(variables: object) -> None:
    try:
        written = json.dumps(variables, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        written = ""
    if not written.startswith("{") or len(check_text("chat_template_kwargs", written)) > MAX_TEMPLATE_KWARGS:
        raise InputError(f"chat_template_kwargs must be a JSON object of at most {MAX_TEMPLATE_KWARGS:,} characters.")
