# mypy: disable-error-code="valid-type"
"""The request bodies. A field that is not here, or a value that we cannot honour, is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from rewardsteer.errors import InputError


def _only(*harmless: object) -> Any:
    """A feature that we lack, which clients send with its do-nothing value."""

    def check(value: object) -> None:
        if value is not None and value not in harmless:
            raise ValueError("this server does not support it")

    return Annotated[None, BeforeValidator(check)]


Zero, Off, Empty = _only(0), _only(False), _only([], {}, "")
NoChoice, TextFormat, TextOnly, One = _only("none", "auto"), _only({"type": "text"}), _only(["text"]), _only(1)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]]
    # Clients send a reply's message back whole.
    name: Empty = None
    refusal: Empty = None
    annotations: Empty = None
    audio: Empty = None
    tool_calls: Empty = None
    function_call: Empty = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        for part in self.content:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise InputError(f"This server reads text alone, not content of type {str(part.get('type'))[:40]!r}.")
        return "\n".join(part["text"] for part in self.content)


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Off = None


class Generation(Strict):
    model: str | None = None
    steer: dict[str, Any] | None = None
    n: int | None = Field(None, ge=1)
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    frequency_penalty: Zero = None
    presence_penalty: Zero = None
    logit_bias: Empty = None
    logprobs: Off = None


class ChatBody(Generation):
    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    thinking: bool | None = None
    metadata: dict[str, str] | None = None
    store: Off = None
    top_logprobs: Zero = None
    tools: Empty = None
    tool_choice: NoChoice = None
    parallel_tool_calls: bool | None = None
    response_format: TextFormat = None
    modalities: TextOnly = None


class CompletionBody(Generation):
    prompt: str | list[str]
    echo: Off = None
    best_of: One = None
    suffix: Empty = None


class ScoreBody(Strict):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    responses: list[str]
    steer: dict[str, Any] | None = None
