"""Whether an answer keeps to its source."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rewardsteer.backends.loading import Location
from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation, Message, check_text
from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, Reward
from rewardsteer.rewards.entailment import DefaultNliModel, NliModel, find_nli_model, loaded
from rewardsteer.rewards.passages import sentences
from rewardsteer.rewards.windows import overlapping
from rewardsteer.tokenization.tokenizer import Tokenizer

CLAIM_SHARE = 6  # A part of the source leaves a sixth of the model's room for the sentence to check.
PARTS_READ = 3


class Grounded(Reward):
    """An NLI model's probability that a source entails the answer: that of the answer's least supported sentence.

    The `source` is by default the conversation. `model` names another NLI model, with `RewardModel`'s loading options.
    """

    bounds = (0.0, 1.0)
    reads_finished = False

    def __init__(self, source: str | None = None, *, model: Any = None, name: str = "grounded", **loading: Any) -> None:
        if source is not None and not check_text("The source", source).strip():
            raise InputError("The source is empty: give its text, or leave it out to use the conversation.")
        if model is None:
            model = DefaultNliModel.of(loading)
        elif not isinstance(model, NliModel | DefaultNliModel):
            model = NliModel(find_nli_model(Location(model, **loading)))
        elif loading:
            raise InputError(f"Grounded takes {next(iter(loading))} only together with a model to load.")
        self.name = name
        self._by_nearest = _Support(name, source, model, slice(1))
        self._by_others = _Support(name, source, model, slice(1, PARTS_READ))

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        claims = [[each for each in sentences(text) if any(map(str.isalnum, each))] for text, _ in responses]
        asked = [Response(claim) for own in claims for claim in own]
        context = replace(context, high_is_bad=False, thresholded=False)
        scores = iter(await self._by_nearest.checked(asked, context))
        bounded = [sorted((next(scores), claim) for claim in own) for own in claims]
        return await event_loop.together(*(self._least_support(own, context) for own in bounded))

    async def _least_support(self, bounded: list[tuple[float, str]], context: Context) -> float:
        """More parts can only raise a sentence's score, so they are read only while it may be the least."""
        least = 1.0 if bounded else 0.0
        for bound, claim in bounded:
            if bound < least:
                least = min(least, max(bound, *await self._by_others.checked([Response(claim)], context)))
        return least


class _Support(Reward):
    """How well one sentence is entailed, by the best of the parts of the source that have these `ranks` for it."""

    bounds = (0.0, 1.0)
    reads_finished = False

    def __init__(self, name: str, source: str | None, model: NliModel | DefaultNliModel, ranks: slice) -> None:
        self.name = name
        self._ranks = ranks
        self._source = source
        self._model = model

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        model = await loaded(self._model)
        limit = model.classifier.reach.limit
        text = self._source or context.conversation.transcript()
        source = await asyncio.to_thread(_source_of, text, model.format.tokenizer, limit - limit // CLAIM_SHARE)

        async def against(part: str, claim: Response) -> float:
            premise = Conversation((Message("user", part),))
            return (await model.evaluate([claim], replace(context, conversation=premise, notes={})))[0]

        async def support(claim: Response) -> float:
            parts = await asyncio.to_thread(source.nearest, claim.text)
            return max(await event_loop.together(*(against(part, claim) for part in parts[self._ranks])), default=0.0)

        return await event_loop.together(*map(support, responses))


class _Source:
    """A text in overlapping parts that a model can read, with an index of their words."""

    def __init__(self, parts: list[str]) -> None:
        self._words = {part: _words(part) for part in parts}
        counts = Counter(word for words in self._words.values() for word in words)
        self._rarity = {word: math.log(len(self._words) / count) for word, count in counts.items()}

    def nearest(self, claim: str) -> list[str]:
        """The parts, from the one that shares most with `claim`, with rare words counting most."""
        words = _words(claim)
        shared = {part: math.fsum(self._rarity[word] for word in own & words) for part, own in self._words.items()}
        return sorted(shared, key=shared.__getitem__, reverse=True)


@lru_cache(16)
def _source_of(text: str, tokenizer: Tokenizer, room: int) -> _Source:
    return _Source(overlapping(text, tokenizer.offsets(text), room))


def _words(text: str) -> set[str]:
    """Words by their first five letters, so that most inflections match."""
    return {word[:5] for word in re.findall(r"\w+", text.casefold())}
