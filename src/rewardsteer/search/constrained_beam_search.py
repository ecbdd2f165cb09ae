"""A beam search for the likeliest text that meets the constraints and ends like a sentence.

Besides the likeliest tokens, each beam is offered the missing keywords and an ending. Beams compete only with those
that miss as many keywords (dynamic beam allocation), so those that have paid for one are never crowded out.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rewardsteer.core.decoding import Logprobs
from rewardsteer.core.prose import count_words, ends_sentence, trails_off
from rewardsteer.core.tokens import Tokens
from rewardsteer.rewards.requirements.phrases import Phrase
from rewardsteer.rewards.requirements.requirement_set import rest_of
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

WIDTH = 24
LEAST_BANK = 2
TOP = 5
TOP_FOR_PATTERNS = 40
KEYWORDS_OFFERED = 4
HORIZON = 48  # steps, and more for each keyword
# Likelihood alone favours the shortest text, which is a list of the keywords. A bonus for tokens would glue words.
WORD_BONUS = 0.6
ENDING_WEIGHT = 3.0  # An unlikely ending saves all the tokens that should have come first, so it costs extra.
ODD_ENDING = 1000.0  # a last resort
FORCED_STOP = -5.0  # A full stop whose log-probability is below this often cuts a sentence short.
MARGIN = 3.0  # Among endings this near the best, the reward decides.
FINALISTS = 16
ENDING_TOKENS = 2  # a full stop and the end token


class Beam(NamedTuple):
    """A draft, and how fluent it has been since the start."""

    draft: Draft
    score: float = 0.0
    pending: Tokens = ()  # the rest of a keyword that it has begun
    missing: tuple[Phrase, ...] = ()  # not counting that one
    is_forced: bool = False  # whether the model would hardly have written its last full stop


class Spellings(NamedTuple):
    """The ways to write a keyword in tokens."""

    anywhere: list[Tokens]
    after_word: list[Tokens]


class ConstrainedBeamSearch:
    """Writes an ending for one draft."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._requirements = search.requirements
        self._encode = search.backend.chat.tokenizer.encode_continuation
        self._ends = search.backend.chat.end_tokens
        self._full_stop = self._encode(".")[:1]
        self._spellings: dict[Phrase, Spellings] = {}
        self._start_length = 0

    async def run(self, start: Draft) -> Beam | None:
        """A finished beam that continues `start` and meets the constraints, if the search finds one."""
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
        firsts = {
            spelling[0] for beam in beams for phrase in beam.missing for spelling in self._spellings[phrase].anywhere
        }
        firsts |= {rest[0] for beam in beams for rest in self._rests(beam)}
        named = {*firsts, *self._ends, *self._full_stop, *(beam.pending[0] for beam in beams if beam.pending)}
        top = TOP_FOR_PATTERNS if self._requirements.fix_form else TOP
        odds = await self._search.peek([beam.draft for beam in beams], top, tuple(sorted(named)))
        grown = [new for beam, own in zip(beams, odds, strict=True) for new in self._expand(beam, own)]

        live = []
        taken = Counter[tuple[int, bool, bool]]()
        seen = set()
        bank_size = max(LEAST_BANK, WIDTH // len({len(beam.missing) for beam in grown} or {0}))
        for beam in sorted(grown, key=lambda beam: -beam.score):
            closes = not beam.missing and not beam.pending and self._closes_sentence(beam.draft)
            can_end = self._spare_tokens(beam) >= ENDING_TOKENS - closes
            bank = (len(beam.missing), closes, can_end)
            size = bank_size if can_end and not closes else LEAST_BANK
            if beam.draft.finished:
                complete.append(beam)
            elif taken[bank] < size and (beam.draft.tokens, beam.pending) not in seen:
                live.append(beam)
                taken[bank] += 1
                seen.add((beam.draft.tokens, beam.pending))
        return live

    def _expand(self, beam: Beam, odds: Logprobs) -> Iterator[Beam]:
        values = odds.named | odds.top
        likeliest = next(iter(odds.top))
        length = len(beam.draft.tokens)
        wanted = self._search.branch(beam.draft, length, (likeliest,))
        for offer in self._offers(beam, odds):
            # A keyword counts from its first token, or the beam would not live to finish it.
            token = offer[0]
            whole = self._search.branch(beam.draft, length, offer)
            missing = tuple(self._requirements.missing(whole.text))
            if values[token] == -math.inf or not self._is_viable(Beam(whole, missing=missing)):
                continue
            if not beam.pending and dodges_limit(self._search, wanted, whole):
                continue
            draft = self._search.branch(beam.draft, length, offer[:1]) if offer[1:] else whole
            cost = -values[token] * (ENDING_WEIGHT if draft.finished or ends_sentence(draft.text) else 1)
            if draft.finished and not (ends_sentence(draft.text) and token in self._ends):
                is_the_models_own = draft.finish_reason == "stop" and token == likeliest and not trails_off(draft.text)
                cost += 0 if is_the_models_own else ODD_ENDING
            bonus = WORD_BONUS * (count_words(draft.text) - count_words(beam.draft.text))
            is_forced = beam.is_forced if draft.finished else ends_sentence(draft.text) and values[token] < FORCED_STOP
            yield Beam(draft, beam.score + bonus - cost, offer[1:], missing, is_forced)

    def _offers(self, beam: Beam, odds: Logprobs) -> list[Tokens]:
        if beam.pending:
            return [beam.pending]
        offers = [(token,) for token in (*odds.top, *(() if beam.missing else (*self._full_stop, *self._ends)))]
        ranked = [self._fitting(phrase, beam.draft.text, odds) for phrase in beam.missing]
        keywords = [
            spelling
            for spellings in sorted(ranked, key=lambda spellings: -odds.named[spellings[0][0]])[:KEYWORDS_OFFERED]
            for spelling in (*spellings[:2], min(spellings, key=len))
        ]
        return list(dict.fromkeys([*offers, *self._rests(beam), *keywords]))

    def _rests(self, beam: Beam) -> list[Tokens]:
        """The rest of each missing phrase that the text's last words have begun."""
        rests = ((phrase, rest_of(phrase, beam.draft.text)) for phrase in beam.missing)
        return [self._encode(f" {rest}") for phrase, rest in rests if rest != " ".join(phrase.text.split())]

    def _fitting(self, phrase: Phrase, text: str, odds: Logprobs) -> list[Tokens]:
        """The spellings that would be a word of their own after `text`, likeliest first."""
        spellings = self._spellings[phrase]
        fitting = spellings.after_word if text[-1:].isalnum() else spellings.anywhere
        return sorted(fitting, key=lambda tokens: (-odds.named[tokens[0]], len(tokens)))

    def _is_viable(self, beam: Beam) -> bool:
        draft = beam.draft
        requirements = self._requirements
        if self._spare_tokens(beam) < 0:
            return False
        if draft.finished:
            has_a_word = requirements.fix_form or any(map(str.isalnum, draft.text))
            return has_a_word and requirements.meet_constraints(draft.text)
        has_words = requirements.leave_room(draft.text, beam.missing)
        return has_words and not draft.in_thought and not requirements.rule_out(draft.text)

    def _spare_tokens(self, beam: Beam) -> int:
        return self._search.room(beam.draft) - len(beam.pending) - self._fewest_tokens(beam.missing)

    def _closes_sentence(self, draft: Draft) -> bool:
        return len(draft.text.rstrip()) > self._start_length and ends_sentence(draft.text)

    def _spell(self, phrase: Phrase) -> Spellings:
        bare = [self._encode(way) for text in phrase.spellings() for way in (text, text[0].upper() + text[1:])]
        spaced = [self._encode(f" {text}") for text in phrase.spellings()]
        anywhere = list(dict.fromkeys(spaced + bare))
        return Spellings(anywhere, spaced if phrase.spaced else anywhere)

    def _fewest_tokens(self, phrases: tuple[Phrase, ...]) -> int:
        return sum(min(map(len, self._spellings[phrase].after_word)) for phrase in phrases)

    async def _choose(self, complete: list[Beam]) -> Beam | None:
        """Of those that also pass the models and functions, the best rewarded among the most fluent."""
        if not complete:
            return None
        search = self._search
        finalists = sorted(complete, key=lambda beam: -beam.score)[:FINALISTS]
        shortfalls = await self._requirements.shortfalls([beam.draft.response for beam in finalists], search.context)
        passing = [beam for beam, own in zip(finalists, shortfalls, strict=True) if own == min(shortfalls)]
        best = await search.best([beam.draft for beam in passing if beam.score > passing[0].score - MARGIN])
        return next(beam for beam in passing if beam.draft is best)


def dodges_limit(search: Search, wanted: Draft, taken: Draft) -> bool:
    """When the word that the model wants has no room, any token but an ending only joins it to the last word."""
    return search.requirements.overrun(wanted.text) and not (taken.finished or ends_sentence(taken.text))
