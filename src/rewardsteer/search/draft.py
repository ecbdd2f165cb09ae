"""An answer in the making. Drafts are immutable and hold no cache handles, so a fork is a copy."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from rewardsteer.core.decoding import Logprobs
from rewardsteer.core.sampling_params import SamplingParams
from rewardsteer.core.tokens import Tokens
from rewardsteer.rewards.base import Response
from rewardsteer.tokenization.chat import EncodedPrompt

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Draft:
    prompt: EncodedPrompt
    sampling: SamplingParams
    branch: int | str = 0  # names its stream of randomness
    is_answer: bool = True
    tokens: Tokens = ()
    text: str = ""  # the answer alone: with its given start, without thoughts or a stop string
    finish_reason: FinishReason | None = None
    thoughts: str = ""
    in_thought: bool = False
    odds: tuple[Logprobs | None, ...] = ()  # of the leading tokens, where they were asked for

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
        return replace(donor, prompt=self.prompt, sampling=self.sampling, branch=self.branch)
