"""What a search gives back. All of it is plain data."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from rewardsteer.core.tools import ToolCall

Event = dict[str, Any]


@dataclass(frozen=True)
class Stats:
    """Tokens that went through each kind of model, and tokens that their caches spared them."""

    backend: str = ""
    prompt_tokens: int = 0
    policy_computed: int = 0
    policy_reused: int = 0
    reward_computed: int = 0
    reward_reused: int = 0
    seconds: float = 0.0
    path: str = ""  # how a local policy runs on its device


@dataclass(frozen=True)
class Score:
    """How one response fares: the weighted reward, its unweighted terms by name, and the requirements it misses."""

    reward: float | None
    rewards: dict[str, float]
    satisfied: bool
    unmet: list[str]
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain data."""
        return asdict(self)


@dataclass(frozen=True)
class Candidate:
    """One answer that a search finished and scored. It may miss requirements, so it is not for a guarded reader."""

    text: str
    reward: float | None
    rewards: dict[str, float]
    satisfied: bool
    unmet: list[str]
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class Alternative:
    """One of the likeliest tokens at a position."""

    id: int
    text: str
    logprob: float


@dataclass(frozen=True)
class TokenLogprob:
    """A generated token and its untempered log-probability. The texts of those `in_text` join to the new text."""

    id: int
    text: str
    logprob: float
    in_text: bool  # as opposed to a thought, a tool call, a stop string or the end token
    top: list[Alternative] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Result:
    """The answer to one request, with its scores and an account of the search that found it."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list, repr=False)
    parsed: Any = None  # the value that a schema or a choice reads from the text
    tool_calls: list[ToolCall] = field(default_factory=list)
    reward: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    finish_reason: Literal["stop", "length", "tool_calls", "unmet", "error"]
    satisfied: bool = True
    unmet: list[str] = field(default_factory=list)
    attempt: str | None = field(default=None, repr=False)  # the best try, when it is withheld from `text`
    method: dict[str, Any]
    seed: int
    thoughts: str = field(default="", repr=False)
    logprobs: list[TokenLogprob] | None = field(default=None, repr=False)  # for each of `token_ids`, if asked for
    candidates: list[Candidate] = field(default_factory=list, repr=False)  # the answer first, then best to worst
    pair: dict[str, Any] | None = field(default=None, repr=False)  # the best and worst answers, as TRL reads them
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    stats: Stats = Stats()
    trace: list[Event] = field(default_factory=list, repr=False)

    @classmethod
    def of_error(cls, message: str, method: dict[str, Any], seed: int) -> Self:
        """The result of a request that failed."""
        return cls(finish_reason="error", satisfied=False, error=message, method=method, seed=seed)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant's message, to append to the conversation."""
        calls = {"tool_calls": [call.to_openai() for call in self.tool_calls]} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text, **calls}

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain data."""
        parsed = self.parsed.model_dump(mode="json") if hasattr(self.parsed, "model_dump") else self.parsed
        return asdict(replace(self, parsed=parsed))


@dataclass(frozen=True)
class Update:
    """One item of a stream: a piece of the answer, an event of the trace, or, last of all, the result."""

    text: str = ""
    event: Event | None = None
    result: Result | None = None
