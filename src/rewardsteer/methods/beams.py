"""The beam search that best-of-n, replacement and DARWIN share (Hung et al. 2024, section 2.2)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rewardsteer.core.tokens import common_prefix_length
from rewardsteer.errors import InputError, check_integer, check_number
from rewardsteer.methods.base import Method
from rewardsteer.search.candidates import Standing
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

MAX_BEAMS = 1024
MAX_PERIOD = 1_000_000
Period = int | str | None  # tokens, the text that ends a step, or None for the whole answer


@dataclass(frozen=True)
class BestOfN(Method):
    """Sample `n` answers and keep the best. With `reject`, drop that share of the unfinished ones as they grow."""

    n: int = 5
    reject: float = 0.0
    after: int = 16
    name = "best-of-n"

    def __post_init__(self) -> None:
        check_beams(self.n, None, 1)
        check_number("reject", self.reject, 0, 0.99)
        check_integer("after", self.after, 1, MAX_PERIOD)

    def search_size(self) -> tuple[int, int]:
        return self.n, self.n

    async def run(self, search: Search) -> Draft:
        return await (self._with_rejection(search) if self.reject else _best_sample(search, self.n, None, 1))

    async def _with_rejection(self, search: Search) -> Draft:
        """Sun et al. 2024 reject when memory is full. Here it is full when the live answers hold n x `after` tokens."""
        beams = fork(search, [await search.render()] * self.n)
        live = list(range(self.n))
        length = 0
        while live:
            step = max(1, self.n * self.after // len(live) - length)
            length += step
            before = list(beams)
            grown = await search.extend([beams[beam] for beam in live], step if live[1:] else None)
            for beam, draft in zip(live, grown, strict=True):
                beams[beam] = draft
            standings = await _score(search, before, beams)
            unfinished = [beam for beam in live if beam in standings and not beams[beam].finished]
            ranked = sorted(unfinished, key=standings.__getitem__, reverse=True)
            if rejected := ranked[max(1, round(len(ranked) * (1 - self.reject))) :]:
                search.record("rejection", beams=rejected, tokens=length)
            live = [beam for beam in live if not beams[beam].finished and beam not in rejected]
        return await search.best([beam for beam in beams if beam.finished])


@dataclass(frozen=True)
class Replacement(Method):
    """Sample `n` answers, and every `period` tokens let the best `keep` replace the rest.

    A text as `period`, such as a blank line, ranks the answers whenever each has written it once more.
    """

    n: int = 5
    period: int | str = 40
    keep: int = 3
    name = "replacement"

    def __post_init__(self) -> None:
        check_beams(self.n, self.period, self.keep)

    def search_size(self) -> tuple[int, int]:
        return self.n, self.n

    async def run(self, search: Search) -> Draft:
        return await _best_sample(search, self.n, self.period, self.keep)


class Outcome(NamedTuple):
    """The end of a beam search."""

    beams: list[Draft]
    standings: list[Standing]
    times_on_top: Counter[int]
    riders: list[Draft]


async def search_beams(
    search: Search,
    beams: list[Draft],
    period: Period,
    keep: int,
    riders: Sequence[Draft] = (),
    commit: bool = False,
) -> Outcome:
    """Decode, rank and replace until every beam has finished. `riders` share the batches and take no part."""
    times_on_top: Counter[int] = Counter()
    while True:
        extended = await _extend_by_period(search, [*beams, *riders], period)
        before = beams
        beams, riders = extended[: len(beams)], extended[len(beams) :]
        standings = await _score(search, before, beams)
        top = sorted(standings, key=lambda beam: (not beams[beam].in_thought, standings[beam]), reverse=True)[:keep]
        times_on_top.update(top)
        for loser in [beam for beam in standings if beam not in top and not beams[beam].finished]:
            winner = search.random.choice(top)
            beams[loser] = beams[loser].with_text_of(beams[winner])
            standings[loser] = standings[winner]
            search.record("replacement", beam=loser, source=winner, tokens=len(beams[winner].tokens))
        if all(beam.finished for beam in beams):
            return Outcome(beams, list(standings.values()), times_on_top, await search.extend(riders))
        if commit:  # The answer will descend from one of these.
            search.commit(beams[0].text[: min(common_prefix_length(beams[0].text, beam.text) for beam in beams)])


def fork(search: Search, starts: Sequence[Draft], first_branch: int = 0) -> list[Draft]:
    """Give each beam its own randomness. At temperature 0 only the first stays greedy, or there would be no search."""
    temperature = search.sampling.exploring_temperature
    return [start.fork(first_branch + index, temperature if index else None) for index, start in enumerate(starts)]


def check_beams(n: int, period: Period, keep: int) -> None:
    """Refuse settings under which the search could not run."""
    check_integer("n", n, 1, MAX_BEAMS)
    check_integer("keep", keep, 1, MAX_BEAMS)
    if isinstance(period, str) and (not period or any(map(str.isalnum, period))):
        raise InputError(
            f'period must be a number of tokens, or a separator in quotes such as "\\n\\n", not {period!r:.60}.'
        )
    if not isinstance(period, str | None):
        check_integer("period", period, 1, MAX_PERIOD)
    if period is not None and keep >= n:
        raise InputError(f"keep={keep} leaves none of the {n} beams to replace: lower keep or raise n.")


async def _extend_by_period(search: Search, drafts: list[Draft], period: Period) -> list[Draft]:
    if not isinstance(period, str):
        return await search.extend(drafts, period)
    steps = {draft.branch: draft.text.lstrip().count(period) for draft in drafts}
    return await search.extend(drafts, until=lambda draft: draft.text.lstrip().count(period) > steps[draft.branch])


async def _best_sample(search: Search, n: int, period: Period, keep: int) -> Draft:
    outcome = await search_beams(search, fork(search, [await search.render()] * n), period, keep, commit=True)
    return await search.best(outcome.beams)


async def _score(search: Search, before: list[Draft], beams: list[Draft]) -> dict[int, Standing]:
    """Standings by beam. A beam that is still thinking has nothing to judge, so it is neither ranked nor replaced."""
    ranked = [index for index, beam in enumerate(beams) if beam.finished or not beam.in_thought]
    standings = dict(zip(ranked, await search.standings([beams[index] for index in ranked]), strict=True))
    states = [
        {
            "tokens": len(new.tokens),
            "added": new.text[len(old.text) if old.tokens else 0 :],
            "reward": standings[i].reward if i in standings else None,
            "shortfall": abs(standings[i].met) if i in standings else None,
            "finished": new.finished,
            "cut": new.finish_reason == "length",
        }
        for i, (old, new) in enumerate(zip(before, beams, strict=True))
    ]
    search.record("scores", beams=states)
    return standings
