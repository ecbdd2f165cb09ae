"""Writes an answer around forbidden text: where some begins, it rewinds and takes another token.

Masking a word's usual token would make the model spell it another way, so the word is let come and then undone.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from rewardsteer.backends.base import takes_tokens
from rewardsteer.core.decoding import Logprobs
from rewardsteer.core.prose import ends_sentence, sentence_ends
from rewardsteer.core.tokens import Tokens, common_prefix_length
from rewardsteer.search.draft import Draft
from rewardsteer.search.reader import DraftTest
from rewardsteer.search.search import Search

TOP = 20
LIKELY = math.log(0.03)  # Another word this likely is taken untried. Without one, the sentence has led into a corner.
LOOK_BACK = 8  # tokens
STEP_BACK_COST = 0.2  # in log-probability, for each token given up
TRIALS = 6
TRIAL_TOKENS = 24
FREE_DETOURS = 12  # and one more for every few tokens that the answer has kept
TOKENS_A_DETOUR = 6


class Detour(NamedTuple):
    """A draft that leaves the old one at its last token."""

    draft: Draft
    logprob: float


async def write_answer(search: Search, draft: Draft, commit: bool = False, until: DraftTest | None = None) -> Draft:
    """Continue `draft` to its end, or `until` it should pause, undoing each breach of a ban on the way."""
    requirements = search.requirements
    if not takes_tokens(search.policy):
        return (await search.extend([draft]))[0]

    def pauses(draft: Draft) -> bool:
        return requirements.first_breach(draft.response) is not None or bool(until and until(draft))

    masked = draft.forbidden
    draft = replace(draft, forbidden=frozenset())
    detours = Detours(search)
    while True:
        if (offset := requirements.first_breach(draft.response)) is not None:
            if (detour := await detours.around(draft, offset)) is None:
                [draft] = await search.extend([replace(draft, forbidden=masked)])
                return draft
            draft = detour
        elif draft.finished or (until and until(draft)):
            return replace(draft, forbidden=masked)
        else:
            watch = pauses if requirements.can_breach else until
            [draft] = await search.extend([draft], commit=commit, until=watch)


class Detours:
    """The ways round one answer's breaches. It never takes the same token at the same place twice."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._tried: defaultdict[Tokens, set[int]] = defaultdict(set)
        self._count = 0

    async def around(self, draft: Draft, offset: int) -> Draft | None:
        """A draft that turns off before the breach at `offset`, if there is one."""
        search = self._search
        self._count += 1
        least = len(search.cut(draft, search.stream.floor_bound()).tokens)
        at = max(least, len(search.cut(draft, offset + 1).tokens) - 1)
        if at >= len(draft.tokens) or self._count > FREE_DETOURS + at // TOKENS_A_DETOUR:
            return None
        breach = draft.text[offset:].casefold()
        here = await self._options(draft, [at], breach)
        if likely := [option for option in here if option.logprob > LIKELY]:
            detour: Draft | None = self._draw(likely)
        else:
            earlier = await self._options(draft, self._earlier_places(draft, at, least), breach)
            detour = await self._first_to_get_through(here + earlier, at) or (here[0].draft if here else None)
        if detour:
            kept = common_prefix_length(detour.text, draft.text)
            search.stream.rewind(draft.text[: min(kept, offset)])
            search.record("detour", offset=kept, dropped=draft.text[kept:], taken=detour.text[kept:])
        return detour

    def _earlier_places(self, draft: Draft, at: int, least: int) -> list[int]:
        """The last few positions of the sentence that holds the breach."""
        before = self._search.branch(draft, at)
        sentence = self._search.cut(draft, max(sentence_ends(before.text), default=0))
        return list(range(max(least, len(sentence.tokens), at - LOOK_BACK), at))

    async def _options(self, draft: Draft, places: list[int], breach: str) -> list[Detour]:
        starts = [self._search.branch(draft, at) for at in places]
        options = []
        for start, logprobs in zip(starts, await self._search.peek(starts, TOP), strict=True):
            self._tried[start.tokens].add(draft.tokens[len(start.tokens)])
            options += self._other_words(start, draft.text[len(start.text) :], logprobs, breach)
        return options

    def _other_words(self, start: Draft, dropped: str, logprobs: Logprobs, breach: str) -> list[Detour]:
        options = []
        for token, logprob in logprobs.top.items():
            turned = self._search.branch(start, len(start.tokens), (token,))
            is_new = token not in self._tried[start.tokens]
            if is_new and _is_another_word(turned, turned.text[len(start.text) :], dropped, breach):
                options.append(Detour(turned, logprob))
        return [each for each in options if self._search.requirements.first_breach(each.draft.response) is None]

    def _draw(self, options: list[Detour]) -> Draft:
        def sampled(option: Detour) -> float:
            noise = self._search.noise("detour", self._count, option.draft.tokens[-1])
            return option.logprob + option.draft.sampling.temperature * noise

        return max(options, key=sampled).draft

    async def _first_to_get_through(self, options: list[Detour], at: int) -> Draft | None:
        """Try the likeliest options side by side, each to the end of its sentence."""

        def is_breached(draft: Draft) -> bool:
            return self._search.requirements.first_breach(draft.response) is not None

        ranked = sorted(options, key=lambda each: STEP_BACK_COST * (at - len(each.draft.tokens)) - each.logprob)
        starts = [option.draft for option in ranked[:TRIALS]]
        for start in starts:
            self._tried[start.tokens[:-1]].add(start.tokens[-1])
        trials = await self._search.extend(
            starts, TRIAL_TOKENS, until=lambda draft: is_breached(draft) or ends_sentence(draft.text)
        )
        return next((trial for trial in trials if not is_breached(trial)), None)


def _is_another_word(turned: Draft, piece: str, dropped: str, breach: str) -> bool:
    """Whether `piece` is no way to dodge: the breach's own start, a word glued to the last, a mark or an early end."""
    if turned.finished and not piece:
        return ends_sentence(turned.text)
    word = piece.strip().casefold()
    if not word.isalnum():
        return word in (",", ".")
    is_glued = dropped[:1].isspace() != piece[:1].isspace()
    return not is_glued and not (breach.startswith(word) and word not in ("a", "an", "i"))
