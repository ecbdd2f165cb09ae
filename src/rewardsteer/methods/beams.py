"""The beam search that best-of-n, replacement and DARWIN share (Hung et al. 2024, section 2.2)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rewardsteer.core.tokens import common_prefix_length
from rewardsteer.errors import InputError, check_integer, check_number
from rewardsteer.methods.base import Method
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

MAX_BEAMS, MAX_PERIOD = 1024, 1_000_000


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

    def size(self) -> tuple[int, int]:
        return self.n, self.n

    async def run(self, search: Search) -> Draft:
        return await (self._with_rejection(search) if self.reject else _best_sample(search, self.n, None, 1))

    async def _with_rejection(self, search: Search) -> Draft:
        """Sun et al. 2024 reject when memory is full. Here it is full when the live answers hold n x `after` tokens."""
        beams, live, length = fork(search, [await search.render()] * self.n), list(range(self.n)), 0
        while live:
            step = max(1, self.n * self.after // len(live) - length)
            grown = await search.extend([beams[beam] for beam in live], step if live[1:] else None)
            before, length = list(beams), length + step
            for beam, draft in zip(live, grown, strict=True):
                beams[beam] = draft
            rewards = await _score(search, before, beams)
            ranked = sorted(
                (beam for beam in live if beam in rewards and not beams[beam].finished), key=lambda beam: -rewards[beam]
            )
            if rejected := ranked[max(1, round(len(ranked) * (1 - self.reject))) :]:
                search.record("rejection", beams=rejected, tokens=length)
            live = [beam for beam in live if not beams[beam].finished and beam not in rejected]
        answers = [beam for beam in beams if beam.finished]
        return best(answers, await search.score(answers))


@dataclass(frozen=True)
class Replacement(Method):
    """Sample `n` answers, and every `period` tokens let the best `keep` replace the rest."""

    n: int = 5
    period: int = 40
    keep: int = 3
    name = "replacement"

    def __post_init__(self) -> None:
        check_beams(self.n, self.period, self.keep)

    def size(self) -> tuple[int, int]:
        return self.n, self.n

    async def run(self, search: Search) -> Draft:
        return await _best_sample(search, self.n, self.period, self.keep)


class Outcome(NamedTuple):
    beams: list[Draft]
    rewards: list[float]
    times_on_top: Counter[int]
    riders: list[Draft]


async def search_beams(
    search: Search,
    beams: list[Draft],
    period: int | None,
    keep: int,
    riders: Sequence[Draft] = (),
    commit: bool = False,
) -> Outcome:
    """Decode, rank and replace until every beam has finished. `riders` share the batches and take no part."""
    times_on_top: Counter[int] = Counter()
    while True:
        extended = await search.extend([*beams, *riders], period)
        before, beams, riders = beams, extended[: len(beams)], extended[len(beams) :]
        rewards = await _score(search, before, beams)
        top = sorted(rewards, key=lambda beam: (beams[beam].in_thought, -rewards[beam]))[:keep]
        times_on_top.update(top)
        for loser in [beam for beam in rewards if beam not in top and not beams[beam].finished]:
            winner = search.random.choice(top)
            beams[loser], rewards[loser] = beams[loser].with_text_of(beams[winner]), rewards[winner]
            search.record("replacement", beam=loser, source=winner, tokens=len(beams[winner].tokens))
        if all(beam.finished for beam in beams):
            return Outcome(beams, list(rewards.values()), times_on_top, await search.extend(riders))
        if commit:  # The answer will descend from one of these.
            search.commit(beams[0].text[: min(common_prefix_length(beams[0].text, beam.text) for beam in beams)])


def fork(search: Search, starts: Sequence[Draft], first_branch: int = 0) -> list[Draft]:
    """Give each beam its own randomness. At temperature 0 only the first stays greedy, or there would be no search."""
    temperature = search.sampling.exploring_temperature
    return [start.fork(first_branch + index, temperature if index else None) for index, start in enumerate(starts)]


def best(answers: Sequence[Draft], rewards: Sequence[float]) -> Draft:
    """The first of the best. One that ran out of tokens while thinking has no answer, whatever its score."""
    return max(zip(answers, rewards, strict=True), key=lambda pair: (not pair[0].in_thought, pair[1]))[0]


def check_beams(n: int, period: int | None, keep: int) -> None:
    check_integer("n", n, 1, MAX_BEAMS)
    check_integer("keep", keep, 1, MAX_BEAMS)
    if period is not None:
        check_integer("period", period, 1, MAX_PERIOD)
        if keep >= n:
            raise InputError(f"keep={keep} leaves none of the {n} beams to replace: lower keep or raise n.")


async def _best_sample(search: Search, n: int, period: int | None, keep: int) -> Draft:
    outcome = await search_beams(search, fork(search, [await search.render()] * n), period, keep, commit=True)
    return best(outcome.beams, outcome.rewards)


async def _score(search: Search, before: list[Draft], beams: list[Draft]) -> dict[int, float]:
    """Rewards by beam. A beam that is still thinking has nothing to judge, so it is neither ranked nor replaced."""
    ranked = [index for index, beam in enumerate(beams) if beam.finished or not beam.in_thought]
    rewards = dict(zip(ranked, await search.score([beams[index] for index in ranked]), strict=True))
    states = [
        {
            "tokens": len(new.tokens),
            "added": new.text[len(old.text) if old.tokens else 0 :],
            "reward": rewards.get(i),
            "finished": new.finished,
        }
        for i, (old, new) in enumerate(zip(before, beams, strict=True))
    ]
    search.record("scores", beams=states)
    return rewards
