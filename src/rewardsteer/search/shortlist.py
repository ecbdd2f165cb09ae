"""Sorts sampled answers into the good and the rest, and chooses among them."""

from typing import NamedTuple

from rewardsteer.backends.base import takes_tokens
from rewardsteer.search.detours import write_answer
from rewardsteer.search.draft import Draft
from rewardsteer.search.flaws import ends_in_loop, flaw_of
from rewardsteer.search.fluency import most_fluent
from rewardsteer.search.repair import needs_ending, shortened
from rewardsteer.search.search import Search
from rewardsteer.search.wordings import BREVITY, RESTATING

CUT_OFF_SHARE = 0.25  # of the answers, above which the policy is asked to be brief
HOPELESS_SHARE = 0.5  # of the answers, above which the request is taken to need more than `max_tokens`
TOKEN_PATIENCE = 1500  # tokens drawn, after which a repair is the better way to meet constraints
PATIENCE = 2  # rounds, after which answers that keep running out are given up on


class Entry(NamedTuple):
    """A sampled answer, and what is wrong with it."""

    draft: Draft
    failure: str | None  # a requirement that it misses
    flaw: str | None

    @property
    def is_good(self) -> bool:
        """Whether it ended by itself, meets the requirements and has no flaw."""
        return not (self.failure or self.flaw) and self.draft.is_complete


class Shortlist:
    """The answers that one search has drawn."""

    def __init__(self, search: Search) -> None:
        self.drawn = 0
        self.rounds = 0
        self._search = search
        self._entries: list[Entry] = []
        self._began_alone = False
        self._request = search.conversation.instruction
        self._hint = " ".join(search.hint(search.conversation, rephrased) for rephrased in (False, True))
        self._keywords = [phrase.text for phrase in search.requirements.missing("")]

    @property
    def good(self) -> list[Draft]:
        """The good answers so far."""
        return [entry.draft for entry in self._entries if entry.is_good]

    @property
    def is_settled(self) -> bool:
        """Whether another round is not worth its cost."""
        can_repair = takes_tokens(self._search.policy) and self._search.requirements.are_constraints
        is_costly = sum(len(entry.draft.tokens) for entry in self._entries) > TOKEN_PATIENCE
        is_hopeless = self.rounds >= PATIENCE and self._cut_off_share > HOPELESS_SHARE
        return bool(self.good) or is_hopeless or (can_repair and is_costly)

    @property
    def failed_rounds(self) -> int:
        """How many times answers have been drawn, a lone first one included."""
        return self.rounds + self._began_alone

    @property
    def tends_to_run_out(self) -> bool:
        """Whether `max_tokens` has cut off a good share of the answers."""
        return self._cut_off_share > CUT_OFF_SHARE

    async def settles_for(self, first: Draft) -> bool:
        """Take a lone first answer, and say whether it will do. If it has streamed, it need only pass and not loop."""
        self.drawn = 1
        self._began_alone = True
        await self.add([first])
        [entry] = self._entries
        if entry.is_good or entry.failure or self.loops(first):
            return entry.is_good
        is_past_help = bool(self._search.stream.floor_bound()) or first.finish_reason == "length"
        return self._search.requirements.judge_prefixes and is_past_help

    def loops(self, draft: Draft) -> bool:
        """Whether the draft has just gone round a loop."""
        return not draft.text[-1:].isalnum() and ends_in_loop(self._own_text(draft), self._request)

    def is_lost(self, draft: Draft) -> bool:
        """Whether the draft can no longer become a good answer."""
        return self.loops(draft) or self._search.requirements.rule_out(draft.text)

    def begin_round(self, width: int) -> None:
        """Count the rows of a new round."""
        if self.failed_rounds == 1:  # From now on, the policy may be told these too.
            self._hint = f"{self._hint} {BREVITY} {RESTATING}"
        self.rounds += 1
        self.drawn += width

    async def add(self, drafts: list[Draft]) -> None:
        """Check drafts that are finished or lost. One that ran past a limit counts as shortened, if it can be."""
        search = self._search
        ended = [self._within_limits(draft) for draft in drafts]
        await search.standings([draft for draft in ended if self._is_worth_scoring(draft)])
        entries = [await self._entry(draft) for draft in ended]
        self._entries += entries
        if entries:
            samples = [{"text": entry.draft.text, "problem": _problem(entry)} for entry in entries]
            search.record("samples", round=self.rounds, samples=samples)

    async def choose(self) -> Draft:
        """The best answer: by the reward if there is one, and else the most fluent. It may still need repair."""
        search = self._search
        passing = [entry for entry in self._entries if not entry.failure]
        sound = [entry for entry in passing if not entry.flaw]
        if finalists := self.good or [entry.draft for entry in sound or passing]:
            return await (search.best(finalists) if search.reward else most_fluent(search, finalists))
        nearest = max(self._entries, key=self._nearness).draft
        return await write_answer(search, nearest)

    @property
    def _cut_off_share(self) -> float:
        """The share of the answers that ran out of tokens, as opposed to past a length limit."""
        ran_out = [entry.draft for entry in self._entries if entry.draft.finish_reason == "length"]
        return sum(not self._search.requirements.overrun(draft.text) for draft in ran_out) / max(1, len(self._entries))

    def _within_limits(self, draft: Draft) -> Draft:
        search = self._search
        can_shorten = draft.finished and takes_tokens(search.policy) and not search.requirements.fix_form
        if can_shorten and needs_ending(search, draft):
            return shortened(search, draft, search.stream.floor_bound()) or draft
        return draft

    def _is_worth_scoring(self, draft: Draft) -> bool:
        return draft.finished and self._search.requirements.meet_constraints(draft.text)

    async def _entry(self, draft: Draft) -> Entry:
        requirements = self._search.requirements
        if self._is_worth_scoring(draft):
            unmet = await requirements.unmet(draft.text, self._search.context)
        else:
            unmet = [each.failure(draft.text) for each in requirements.constraints if each.measure(draft.response) < 1]
        failure = unmet[0] if unmet else None if draft.finished and not draft.in_thought else "it did not finish"
        return Entry(draft, failure, self._flaw(draft))

    def _flaw(self, draft: Draft) -> str | None:
        if self.loops(draft):
            return "it repeats itself"
        if needs_ending(self._search, draft):
            return "it breaks off"
        if self._search.requirements.fix_form or draft.opens_call or not draft.finished:
            return None
        return flaw_of(self._own_text(draft), self._request, self._hint, self._keywords, draft.finish_reason == "stop")

    def _nearness(self, entry: Entry) -> tuple[bool, bool, int, bool]:
        """How little a repair would have to add."""
        missing = self._search.requirements.missing(entry.draft.text)
        return not entry.draft.in_thought, not self.loops(entry.draft), -len(missing), entry.flaw is None

    def _own_text(self, draft: Draft) -> str:
        return draft.text[len(draft.prompt.prefill) :]


def _problem(entry: Entry) -> str | None:
    if not entry.draft.finished:
        return entry.flaw or entry.failure
    return entry.failure or entry.flaw or (None if entry.is_good else "it was cut off")
