"""An answer in the making."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from rewardsteer.core.decoding import Logprobs
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.token_filter import TokenFilter
from rewardsteer.core.tokens import Tokens
from rewardsteer.rewards.base import Response
from rewardsteer.tokenization.call_finder import Finding
from rewardsteer.tokenization.chat import EncodedPrompt, Reading

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Draft:
    """A prompt and the tokens generated after it so far. It is immutable and holds no cache, so a fork is a copy."""

    prompt: EncodedPrompt
    sampling: SamplingParams
    branch: int | str = 0  # names its stream of randomness
    is_answer: bool = True  # as opposed to scratch work, to which the requirements do not apply
    filters: tuple[TokenFilter, ...] = ()
    forbidden: frozenset[int] = frozenset()
    tokens: Tokens = ()
    text: str = ""  # the answer alone: with its given start, without thoughts or a stop string
    finish_reason: FinishReason | None = None
    thoughts: str = ""
    in_thought: bool = False
    odds: tuple[Logprobs | None, ...] = ()  # of the leading tokens, where they were asked for
    reading: Reading | None = field(default=None, repr=False, compare=False)  # spares decoding the tokens again
    stops_from: int | None = None  # the offset in the text at which `min_tokens` was reached
    call_start: int | None = None  # how many tokens come before the tool call at whose opening it ended
    finding: Finding = field(default=Finding(), repr=False, compare=False)  # spares looking for one again

    @property
    def finished(self) -> bool:
        """Whether it takes no more tokens."""
        return self.finish_reason is not None

    @property
    def opens_call(self) -> bool:
        """Whether it ended where the model began a tool call. The call is searched for afterwards."""
        return self.call_start is not None

    @property
    def is_complete(self) -> bool:
        """Whether it has some text and ended by itself, rather than at a limit."""
        return self.finish_reason == "stop" and bool(self.text.strip())

    @property
    def answer_start(self) -> int:
        """How many of its tokens come before the answer."""
        if self.reading is None or not self.reading.in_thought:
            return (self.reading and self.reading.answer_start) or 0
        return len(self.tokens) if self.call_start is None else self.call_start

    @property
    def response(self) -> Response:
        """What a reward sees of it."""
        return Response(self.text, self.finished)

    def fork(self, branch: int | str, temperature: float | None = None) -> Self:
        """The same text, to be continued with other randomness."""
        sampling = self.sampling if temperature is None else replace(self.sampling, temperature=temperature)
        return replace(self, branch=branch, sampling=sampling)

    def with_text_of(self, donor: Self) -> Self:
        """The donor's text under this draft's own instruction and randomness."""
        return replace(donor, prompt=self.prompt, sampling=self.sampling, branch=self.branch, filters=self.filters)
