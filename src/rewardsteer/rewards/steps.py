"""Process reward models, which score each step of an answer."""

import asyncio
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from rewardsteer.backends.base import Encoded
from rewardsteer.core.conversation import Conversation
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.windows import Windowed
from rewardsteer.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

COMBINATIONS = ("least", "last", "product")
MAX_STEPS = 2000


def check_steps(combination: str | None, separator: str | None) -> None:
    """Refuse an unknown way to combine the steps' scores, or an empty separator."""
    if combination not in (None, *COMBINATIONS):
        raise InputError(f"steps must be one of {', '.join(COMBINATIONS)}, not {combination!r}.")
    if separator is not None and not (isinstance(separator, str) and separator):
        raise InputError(r'step_separator must be the text that ended each step in training, such as "\n".')


class Steps:
    """Reads an answer as TRL trains on it: the prompt, then each step and its separator, all encoded apart."""

    def __init__(self, pretrained: "PreTrainedTokenizerBase", combination: str | None, separator: str | None) -> None:
        self._tokenizer = Tokenizer(pretrained)
        self._opening = () if pretrained.bos_token_id is None else (pretrained.bos_token_id,)
        self._combination = combination or "least"
        self._separator = separator or "\n"

    async def score(self, model: Windowed, responses: Sequence[Response], context: Context) -> list[float]:
        """Each response's combined probability that its steps are right. One without a step scores 0."""
        inputs = await asyncio.to_thread(
            lambda: [self._inputs(context.conversation, text, model.limit) for text, _ in responses]
        )
        if any(len(own[-1].tokens) == model.limit for own in inputs if own):
            context.notes[f"{model.name} reads {model.limit:,} tokens, so it saw only that many before a step."] = None
        known = context.windows.setdefault(model.owner, {})
        new = list(dict.fromkeys(each for own in inputs for each in own if each not in known))
        known.update(zip(new, await model.read(new, context), strict=True))
        combine = math.prod if self._combination == "product" else min
        return [combine(known[each] for each in own) if own else 0.0 for own in inputs]

    def _inputs(self, conversation: Conversation, response: str, limit: int) -> list[Encoded]:
        """The tokens up to the end of each step that counts. The model is causal, so they share its cache."""
        texts = [conversation.transcript(), *(step for step in response.split(self._separator) if step.strip())]
        if len(texts) > MAX_STEPS + 1:
            raise InputError(
                f"The answer has more than {MAX_STEPS:,} steps: shorten it, or use another step_separator."
            )
        prompt, *steps = (self._tokenizer.encode_marked(self._tokenizer.escape(text)) for text in texts)
        separator = self._tokenizer.encode_marked(self._separator)
        _, *ends = accumulate(
            steps, lambda start, step: (start + step + separator)[-limit:], initial=self._opening + prompt
        )
        return [Encoded(tokens) for tokens in (ends[-1:] if self._combination == "last" else ends)]
