"""The request bodies. A field that would change the answer, and that we cannot honour, is refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from rewardsteer.core.settings import Setting
from rewardsteer.errors import InputError
from rewardsteer.request.options import SAMPLING_SETTINGS, TOOL_OPTIONS

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
Idle = dict[str, list[object]]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]


class Body(BaseModel):
    """A JSON object. Nulls, `ignored` fields and the `idle` values of features that we lack are dropped from it."""

    model_config = ConfigDict(extra="forbid", strict=True)

    ignored: ClassVar[tuple[str, ...]] = ()
    idle: ClassVar[Idle] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_what_changes_nothing(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        kept = {name: value for name, value in data.items() if value is not None and name not in cls.ignored}
        return {name: value for name, value in kept.items() if value not in cls.idle.get(name, [])}


class ChatMessage(Body):
    """One turn. Clients send a reply's message back whole, with whatever their library has added to it."""

    ignored = ("name", "refusal", "annotations", "parsed", "reasoning", "reasoning_content")
    idle: ClassVar[Idle] = {"function_call": [{}], "audio": [{}]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] = ""
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    def plain(self) -> dict[str, Any]:
        """The message as `Steerer.generate` takes it."""
        parts = [{"type": "text", "text": self.content}] if isinstance(self.content, str) else self.content
        for part in parts:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise InputError(f"This server reads text alone, not content of type {str(part.get('type'))[:40]!r}.")
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": "\n".join(part["text"] for part in parts)}


class StreamOptions(Body):
    """What a stream holds besides the answer."""

    ignored = ("include_obfuscation",)

    include_usage: bool = False


class NamedSchema(Body):
    """The schema of a response format. It is always met strictly."""

    ignored = ("name", "strict")

    description: str | None = None
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")


class ResponseFormat(Body):
    """The form that an answer must have."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def required_schema(self) -> dict[str, Any] | None:
        """The JSON schema that says the same."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InputError("response_format takes json_schema if, and only if, that is its type.")
        if self.json_schema is None:
            return {"type": "object"} if self.type == "json_object" else None
        description = self.json_schema.description
        return ({"description": description} if description else {}) | self.json_schema.schema_


class Steered(Body):
    """A body that may name the model and say how to steer."""

    model: str | None = None
    steer: dict[str, Any] = Field(default_factory=dict)


def _optional_field(setting: Setting) -> Any:
    kind: Any = setting.kind
    return (kind | list[kind] if setting.many else kind) | None, None


_Sampled: Any = create_model(
    "Sampled", __base__=Steered, **{name: _optional_field(setting) for name, setting in SAMPLING_SETTINGS.items()}
)


class Generation(_Sampled):  # type: ignore[misc]
    """What both kinds of completion take, which includes every sampling option."""

    ignored = (
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    )
    idle: ClassVar[Idle] = {
        "best_of": [1],
        "echo": [False],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "logit_bias": [{}],
        "min_p": [0],
        "modalities": [["text"]],
        "store": [False],
        "suffix": [""],
        "verbosity": ["medium"],
    }

    n: int = Field(1, ge=1)
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    def steering(self) -> dict[str, Any]:
        """The client's `steer`, with its response format as one more requirement."""
        schema = self.response_format.required_schema()
        if schema is not None and self.steer.get("json_schema") is not None:
            raise InputError("Give either response_format or steer.json_schema.")
        return dict(self.steer) if schema is None else {**self.steer, "json_schema": schema}

    def options(self) -> dict[str, Any]:
        """The keywords of `Steerer.generate` that the client has set, but for the seed."""
        return self._given(*SAMPLING_SETTINGS)

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


class ChatBody(Generation):
    """The body of /v1/chat/completions."""

    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    reasoning_effort: Effort | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    def options(self) -> dict[str, Any]:
        given = super().options() | self._given("logprobs", "top_logprobs", *TOOL_OPTIONS)
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if self.reasoning_effort == "none":
            given.setdefault("thinking", False)
        elif self.reasoning_effort is not None:
            effort = {"reasoning_effort": self.reasoning_effort}
            given["chat_template_kwargs"] = effort | given.get("chat_template_kwargs", {})
        return given


class CompletionBody(Generation):
    """The body of /v1/completions. A prompt is a text or its token ids, and `logprobs` counts the alternatives."""

    prompt: str | list[str] | list[TokenId] | list[list[TokenId]]
    logprobs: int | bool = False

    def options(self) -> dict[str, Any]:
        wanted = {} if self.logprobs is False else {"logprobs": True, "top_logprobs": int(self.logprobs)}
        return super().options() | wanted

    def prompts(self) -> list[Any]:
        """The one prompt, or each of several."""
        is_one = isinstance(self.prompt, str) or all(isinstance(each, int) for each in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)


class ScoreBody(Steered):
    """The body of /v1/score."""

    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    responses: list[str]
