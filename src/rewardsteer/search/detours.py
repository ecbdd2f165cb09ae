"""Writes an answer around forbidden text: where some begins, it rewinds and takes another token.

Masking a word's usual token would make the model spell it another way, so the word is let come and then undone.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from rewardsteer.backends.base import takes_tokens
from rewardsteer.core.decoding import Logprobs
from rewardsteer.core.prose import ends_sentence, plain_words, sentence_ends, split_sentences
from rewardsteer.core.tokens import Tokens, common_prefix_length
from rewardsteer.rewards.base import Response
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
    if not (search.requirements.can_breach and takes_tokens(search.policy)):
        return (await search.extend([draft], commit=commit, until=until))[0]
    detours = Detours(search)
    masked = draft.forbidden

    def pauses(draft: Draft) -> bool:
        return detours.is_breached(draft) or bool(until and until(draft))

    draft = replace(draft, forbidden=frozenset())
    while True:
        if detours.is_breached(draft):
            if (detour := await detours.around(draft)) is None:
                return (await search.extend([replace(draft, forbidden=masked)]))[0]
            kept = common_prefix_length(detour.text, draft.text)
            search.stream.rewind(detour.text[:kept])
            search.record("detour", offset=kept, dropped=draft.text[kept:], taken=detour.text[kept:])
            draft = detour
        elif draft.finished or pauses(draft):
            return replace(draft, forbidden=masked)
        else:
            [draft] = await search.extend([draft], commit=commit, until=pauses)


class Detours:
    """The ways round the breaches of some drafts. No draft takes the same token at the same place twice."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._tried: defaultdict[tuple[int | str, Tokens], set[int]] = defaultdict(set)  # by branch and place
        self._counts = Counter[int | str]()

    def is_breached(self, draft: Draft) -> bool:
        """Whether the draft has something forbidden."""
        return self._search.requirements.first_breach(draft.response) is not None

    async def around(self, draft: Draft) -> Draft | None:
        """A draft that turns off before this one's first breach, if there is one."""
        search = self._search
        offset = search.requirements.first_breach(draft.response) or 0
        self._counts[draft.branch] += 1
        least = len(search.cut(draft, search.stream.floor_bound()).tokens)
        at = max(least, len(search.cut(draft, offset + 1).tokens) - 1)
        if at >= len(draft.tokens) or self._counts[draft.branch] > FREE_DETOURS + at // TOKENS_A_DETOUR:
            return None
        breach = draft.text[offset:].casefold()
        here = await self._options(draft, self._places_within(draft, at), breach)
        if likely := [option for option in here if option.logprob > LIKELY]:
            return self._draw(likely)
        earlier = await self._options(draft, self._earlier_places(draft, at, least), breach)
        return await self._first_to_get_through(here + earlier, at) or (self._draw(here) if here else None)

    def _places_within(self, draft: Draft, at: int) -> list[int]:
        """Where the breach begins, and where each later word of a banned phrase does."""
        places = [at]
        for place in range(at + 1, min(at + LOOK_BACK, len(draft.tokens))):
            before = self._search.branch(draft, place).text
            if self._search.requirements.first_breach(Response(before)) is not None:
                break
            if draft.text[len(before) :].startswith(" "):
                places.append(place)
        return places

    def _earlier_places(self, draft: Draft, at: int, least: int) -> list[int]:
        """The last few positions of the sentence that holds the breach."""
        before = self._search.branch(draft, at)
        sentence = self._search.cut(draft, max(sentence_ends(before.text), default=0))
        return list(range(max(least, len(sentence.tokens), at - LOOK_BACK), at))

    async def _options(self, draft: Draft, places: list[int], breach: str) -> list[Detour]:
        starts = [self._search.branch(draft, at) for at in places]
        options = []
        for start, logprobs in zip(starts, await self._search.peek(starts, TOP), strict=True):
            self._tried[start.branch, start.tokens].add(draft.tokens[len(start.tokens)])
            options += self._other_words(start, draft.text[len(start.text) :], logprobs, breach)
        return options

    def _other_words(self, start: Draft, dropped: str, logprobs: Logprobs, breach: str) -> list[Detour]:
        options = []
        for token, logprob in logprobs.top.items():
            turned = self._search.branch(start, len(start.tokens), (token,))
            piece = turned.text[len(start.text) :]
            is_new = token not in self._tried[start.branch, start.tokens]
            if is_new and _is_another_word(turned, piece, dropped, breach) and self._is_allowed(turned, piece):
                options.append(Detour(turned, logprob))
        return options

    def _is_allowed(self, turned: Draft, piece: str) -> bool:
        requirements = self._search.requirements
        is_banned = requirements.first_breach(Response(turned.text)) is not None
        return not is_banned and not requirements.is_misspelling(piece.strip())

    def _draw(self, options: list[Detour]) -> Draft:
        def sampled(option: Detour) -> float:
            noise = self._search.noise("detour", option.draft.branch, len(option.draft.tokens), option.draft.tokens[-1])
            return option.logprob + option.draft.sampling.temperature * noise

        return max(options, key=sampled).draft

    async def _first_to_get_through(self, options: list[Detour], at: int) -> Draft | None:
        """Try the likeliest options side by side, each to the end of its sentence."""
        ranked = sorted(options, key=lambda each: STEP_BACK_COST * (at - len(each.draft.tokens)) - each.logprob)
        starts = [option.draft for option in ranked[:TRIALS]]
        for start in starts:
            self._tried[start.branch, start.tokens[:-1]].add(start.tokens[-1])
        trials = await self._search.extend(
            starts, TRIAL_TOKENS, until=lambda draft: self.is_breached(draft) or ends_sentence(draft.text)
        )
        return next((trial for trial in trials if not self.is_breached(trial)), None)


def _is_another_word(turned: Draft, piece: str, dropped: str, breach: str) -> bool:
    """Whether `piece` is no dodge: the breach's start, a glued or doubled word, markup or an early end."""
    if turned.finished and not piece:
        return ends_sentence(turned.text)
    word = piece.strip().casefold()
    if not word.isalnum():
        return word in (",", ".")
    is_glued = dropped[:1].isspace() != piece[:1].isspace()
    is_its_start = breach.startswith(word) or dropped.lstrip().casefold().startswith(word)
    is_doubled = len(word) > 2 and plain_words(split_sentences(turned.text)[-1]).count(word) > 1
    return not (is_glued or is_doubled) and not (is_its_start and word not in ("a", "an", "i"))
