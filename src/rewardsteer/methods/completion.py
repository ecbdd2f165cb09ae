"""A beam search for the likeliest text that meets the constraints and ends like a sentence.

Besides the likeliest tokens, each beam is offered the missing keywords and an ending. Beams compete only with those
that miss as many keywords (Post and Vilar 2018), so the ones that have paid for a keyword are never crowded out.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rewardsteer.draft import Draft
from rewardsteer.rewards.words import Phrase, count_words, ends_sentence
from rewardsteer.search import Search
from rewardsteer.work import Odds, Tokens

WIDTH, LEAST_BANK = 24, 2
TOP, TOP_FOR_PATTERNS = 5, 40
KEYWORDS_OFFERED = 4
HORIZON = 48  # steps, and more for each keyword
TOKEN_BONUS = 1.0  # Likelihood alone would favour the shortest text, which is a list of the keywords.
ODD_ENDING = 1000.0  # a last resort
MARGIN = 3.0  # Among endings this near the best, the reward decides.
FINALISTS = 16


class Beam(NamedTuple):
    draft: Draft
    score: float = 0.0
    pending: Tokens = ()  # the rest of a keyword that it has begun
    missing: tuple[Phrase, ...] = ()  # not counting that one


class Completion:
    def __init__(self, search: Search, may_pause: bool) -> None:
        """With `may_pause`, the first sentence end will do, and the caller continues from there."""
        self._search, self._requirements, self._may_pause = search, search.requirements, may_pause
        self._encode, self._ends = search.backend.chat.codec.encode_continuation, search.backend.chat.end_tokens
        self._full_stop = self._encode(".")[:1]
        self._spellings: dict[Phrase, list[Tokens]] = {}
        self._start_length = 0

    async def run(self, start: Draft) -> Draft | None:
        missing = tuple(self._requirements.missing(start.text))
        self._spellings = {phrase: self._spell(phrase) for phrase in self._requirements.missing("")}
        self._start_length = len(start.text.rstrip())
        horizon = max(0, start.sampling.min_tokens - len(start.tokens)) + HORIZON + 4 * self._fewest_tokens(missing)
        beams = [] if start.finished else [Beam(start, missing=missing)]
        complete: list[Beam] = []
        for _ in range(horizon):
            if not beams:
                break
            beams = await self._step(beams, complete)
            best = max((beam.score for beam in complete), default=-math.inf)
            beams = [beam for beam in beams if beam.score > best - MARGIN]
        return await self._choose(complete)

    async def _step(self, beams: list[Beam], complete: list[Beam]) -> list[Beam]:
        firsts = {spelling[0] for beam in beams for phrase in beam.missing for spelling in self._spellings[phrase]}
        named = {*firsts, *self._ends, *self._full_stop, *(beam.pending[0] for beam in beams if beam.pending)}
        top = TOP_FOR_PATTERNS if self._requirements.have_a_pattern else TOP
        odds = await self._search.peek([beam.draft for beam in beams], top, tuple(sorted(named)))
        grown = [new for beam, own in zip(beams, odds, strict=True) for new in self._expand(beam, own)]

        live, taken, seen = [], Counter[tuple[int, bool]](), set()
        bank_size = max(LEAST_BANK, WIDTH // len({len(beam.missing) for beam in grown} or {0}))
        for beam in sorted(grown, key=lambda beam: -beam.score):
            closes = not beam.missing and not beam.pending and self._closes_sentence(beam.draft)
            bank = (len(beam.missing), closes)
            if beam.draft.finished or (closes and self._may_pause):
                complete.append(beam)
            elif taken[bank] < (LEAST_BANK if closes else bank_size) and (beam.draft.tokens, beam.pending) not in seen:
                live.append(beam)
                taken[bank] += 1
                seen.add((beam.draft.tokens, beam.pending))
        return live

    def _expand(self, beam: Beam, odds: Odds) -> Iterator[Beam]:
        values, likeliest = odds.named | odds.top, next(iter(odds.top))
        for (token, *rest), phrase in self._offers(beam, odds):
            draft = self._search.branch(beam.draft, len(beam.draft.tokens), (token,))
            missing = self._requirements.missing(draft.text)
            if rest:  # Count the keyword from its first token, or the beam would not live to finish it.
                missing = [each for each in missing if each is not phrase and (phrase or each in beam.missing)]
            new = Beam(draft, beam.score + values[token] + TOKEN_BONUS, tuple(rest), tuple(missing))
            if values[token] == -math.inf or not self._is_viable(new):
                continue
            is_natural = ends_sentence(draft.text) or (draft.finish_reason == "stop" and token == likeliest)
            yield new._replace(score=new.score - ODD_ENDING) if draft.finished and not is_natural else new

    def _offers(self, beam: Beam, odds: Odds) -> list[tuple[Tokens, Phrase | None]]:
        if beam.pending:
            return [(beam.pending, None)]
        endings = () if beam.missing else (*self._full_stop, *self._ends)
        offers: list[tuple[Tokens, Phrase | None]] = [
            ((token,), None) for token in dict.fromkeys((*odds.top, *endings))
        ]
        ranked = [(self._fitting(phrase, beam.draft.text, odds), phrase) for phrase in beam.missing]
        for spellings, phrase in sorted(ranked, key=lambda pair: -odds.named[pair[0][0][0]])[:KEYWORDS_OFFERED]:
            offers += [(spelling, phrase) for spelling in dict.fromkeys((*spellings[:2], min(spellings, key=len)))]
        return offers

    def _fitting(self, phrase: Phrase, text: str, odds: Odds) -> list[Tokens]:
        """The spellings that would be a word of their own after `text`, likeliest first."""
        decode, joins = self._search.backend.chat.codec.decode, phrase.spaced and text[-1:].isalnum()
        spellings = self._spellings[phrase]
        apart = [tokens for tokens in spellings if decode(self._full_stop + tokens)[1:2] == " "] if joins else spellings
        return sorted(apart or spellings, key=lambda tokens: (-odds.named[tokens[0]], len(tokens)))

    def _is_viable(self, beam: Beam) -> bool:
        draft, requirements = beam.draft, self._requirements
        if draft.finished:
            return bool(draft.text.strip()) and all(
                each.measure(draft.response) == 1 for each in requirements.constraints
            )
        has_words = count_words(draft.text) + requirements.fewest_words(beam.missing) <= requirements.word_limit
        return has_words and not draft.in_thought and not requirements.rule_out(draft.text)

    def _closes_sentence(self, draft: Draft) -> bool:
        return len(draft.text.rstrip()) > self._start_length and ends_sentence(draft.text)

    def _spell(self, phrase: Phrase) -> list[Tokens]:
        ways = [way for text in phrase.spellings() for way in (f" {text}", text, text[0].upper() + text[1:])]
        return list(dict.fromkeys(map(self._encode, ways)))

    def _fewest_tokens(self, phrases: tuple[Phrase, ...]) -> int:
        return sum(min(map(len, self._spellings[phrase])) for phrase in phrases)

    async def _choose(self, complete: list[Beam]) -> Draft | None:
        """Of those that also pass the models and functions, the best rewarded among the most fluent."""
        if not complete:
            return None
        finalists, search = sorted(complete, key=lambda beam: -beam.score)[:FINALISTS], self._search
        shortfalls = await self._requirements.shortfalls([beam.draft.response for beam in finalists], search.context)
        passing = [beam for beam, own in zip(finalists, shortfalls, strict=True) if own == min(shortfalls)]
        drafts = [beam.draft for beam in passing if beam.score > passing[0].score - MARGIN]
        scores = await search.score(drafts)
        return drafts[scores.index(max(scores))]
