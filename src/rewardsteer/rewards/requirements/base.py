"""Hard requirements: rewards from 0 to 1, where 1 means met."""

import asyncio
from collections.abc import Sequence
from typing import Any

from rewardsteer.backends.base import ServerFormat
from rewardsteer.core.conversation import Conversation
from rewardsteer.core.token_filter import AnswerLimits, TokenFilter
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.requirements.phrases import Phrase
from rewardsteer.tokenization.chat import EncodedPrompt
from rewardsteer.tokenization.tokenizer import Tokenizer


class Requirement(Reward):
    """Something that an answer must be, or be withheld. It scores 1 when met, and lower scores say how near it is.

    A requirement describes itself to the search through the attributes and methods below, which are all optional.
    """

    bounds = (0.0, 1.0)
    judges_prefixes = False  # If the first sentences of an answer meet it, a stream may show them.
    forbids = False  # It keeps something out, so the text after a given start must also meet it by itself.
    needs_ending = False  # It is about the whole answer, so one that is cut short does not do.
    limits_length = False  # Its instruction goes last, where small models follow it best.
    fixes_form = False  # It dictates the answer's form, so the answer need not read as prose.
    filters_last = False  # Its filter can only force an ending, so it is used once plain samples have failed.
    server_format: ServerFormat | None = None  # what a chat API's structured output can enforce of it
    server_instruction: str | None = None  # what a chat API is told besides, since no filter enforces it there

    def instruction(self, conversation: Conversation) -> str | None:
        """A sentence that asks the policy to meet it. Rewards never see it."""
        return None

    def rephrased_instruction(self, conversation: Conversation) -> str | None:
        """`instruction` in other words, for a model that does not follow those."""
        return self.instruction(conversation)

    async def token_filter(self, prompt: EncodedPrompt, limits: AnswerLimits, context: Context) -> TokenFilter | None:
        """What masks the tokens that could not meet it, in answers to `prompt`."""
        return None

    def may_show(self, start: str) -> bool:
        """Whether a stream may show this start of an answer, given that the start meets it."""
        return self.judges_prefixes

    def failure(self, text: str) -> str:
        """How `result.unmet` names it, when `text` does not meet it."""
        return self.name

    def parse(self, text: str) -> Any:
        """The value for `result.parsed` of a text that meets it."""
        return None

    def contradicts(self, other: "Requirement") -> str | None:
        """Why no answer can meet both this and `other`, which may be itself."""
        return None


class Constraint(Requirement):
    """A requirement on the text itself, quick enough to check on every token. Subclasses write `measure`."""

    judges_prefixes = True

    def measure(self, response: Response) -> float:
        """The score of one response, from 0 to 1."""
        raise NotImplementedError

    def rules_out(self, text: str) -> bool:
        """Whether no continuation of the unfinished `text` can meet it."""
        return False

    def overruns(self, text: str) -> bool:
        """Whether `text` is too long for it, so that generation can stop."""
        return False

    def first_breach(self, response: Response) -> int | None:
        """The offset at which the first forbidden thing begins. The search rewinds to there and draws again."""
        return None

    def is_misspelling(self, word: str) -> bool:
        """Whether `word` only passes because it is a forbidden one misspelt."""
        return False

    def missing(self, text: str) -> list[Phrase]:
        """The phrases that a repair must add to `text`."""
        return []

    def forbidden_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Tokens that break it wherever they stand."""
        return frozenset()

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        return await asyncio.to_thread(lambda: [self.measure(response) for response in responses])
