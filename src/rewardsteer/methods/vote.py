"""Self-consistency (Wang et al. 2023): sample many answers, and keep one that gives the commonest result."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from rewardsteer.backends.base import takes_tokens
from rewardsteer.core import event_loop
from rewardsteer.errors import InputError, RewardError, check_integer, summary
from rewardsteer.methods.base import Method
from rewardsteer.methods.beams import MAX_BEAMS, fork
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

CHUNK = 16  # tokens between counts
SAFE_LEAD = 2.0  # standard deviations, between two results that are equally likely

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def last_number(text: str) -> str | None:
    """The last number in `text`, written so that 1,200.0 equals 1200."""
    numbers = _NUMBER.findall(text)
    return f"{Decimal(numbers[-1].replace(',', '')).normalize():f}" if numbers else None


def whole_text(text: str) -> str | None:
    """`text` without regard to case, spacing or a full stop."""
    return " ".join(text.casefold().split()).rstrip(".") or None


EXTRACTORS: dict[str, Callable[[str], Hashable]] = {"number": last_number, "text": whole_text}


class Tally(NamedTuple):
    """The weight of the votes for each result, and the answers that cast them."""

    votes: dict[Hashable, float]
    voters: dict[Hashable, list[Draft]]


@dataclass(frozen=True)
class Vote(Method):
    """Sample `n` answers, and return the best of those with the result that most of them give.

    `answer(text)` gives an answer's result, or None if it has none. It may also be "number", for the last number in
    the text, or "text". By default it is "number" if most answers have one. With a reward, votes are weighted by it.
    """

    n: int = 16
    answer: Callable[[str], Hashable] | str | None = None
    name = "vote"
    needs_reward = False

    def __post_init__(self) -> None:
        check_integer("n", self.n, 1, MAX_BEAMS)
        is_named = isinstance(self.answer, str) and self.answer in EXTRACTORS
        if not (self.answer is None or is_named or callable(self.answer)):
            raise InputError(f"answer must be {', '.join(EXTRACTORS)} or a function of the text, not {self.answer!r}.")

    def search_size(self) -> tuple[int, int]:
        return self.n, self.n

    async def run(self, search: Search) -> Draft:
        live = fork(search, [await search.render()] * self.n)
        finished: list[Draft] = []
        tally = Tally({}, {})
        while live and not _is_safe(tally, len(live)):
            grown = await search.extend(live, CHUNK if takes_tokens(search.policy) else None)
            live = [draft for draft in grown if not draft.finished]
            if len(live) < len(grown):
                finished += [draft for draft in grown if draft.finished]
                tally = await self._count(search, finished)
        ranked = sorted(tally.votes, key=tally.votes.__getitem__, reverse=True)
        counts = [{"answer": str(result), "votes": tally.votes[result]} for result in ranked]
        search.record("vote", tally=counts, unfinished=len(live))
        return await search.best(tally.voters[ranked[0]] if ranked else finished)

    async def _count(self, search: Search, finished: list[Draft]) -> Tally:
        """Only a complete answer that meets the requirements has a vote."""
        standings = await search.standings(finished)
        voters = [
            (draft, reward)
            for draft, (met, reward) in zip(finished, standings, strict=True)
            if draft.is_complete and not met
        ]
        results = await event_loop.in_user_thread(lambda: self._results([draft.text for draft, _ in voters]))
        tally = Tally(defaultdict(float), defaultdict(list))
        for (draft, reward), result in zip(voters, results, strict=True):
            if result is not None:
                tally.votes[result] += _weight(search, reward)
                tally.voters[result].append(draft)
        return tally

    def _results(self, texts: list[str]) -> list[Hashable]:
        usual = "number" if 2 * sum(last_number(text) is not None for text in texts) > len(texts) else "text"
        extract = self.answer if callable(self.answer) else EXTRACTORS[self.answer or usual]
        try:
            results = [extract(text) for text in texts]
            hash(tuple(results))
        except Exception as error:
            raise RewardError(f"The vote's answer function failed with {summary(error)}") from error
        return results


def _weight(search: Search, reward: float) -> float:
    """From 0 to 1: the reward's place between its bounds, or the sigmoid of one that has none."""
    if search.reward is None:
        return 1.0
    low, high = search.reward.bounds
    if 0 < high - low < math.inf:
        return (reward - low) / (high - low)
    return math.exp(min(reward, 0)) / (1 + math.exp(-abs(reward)))


def _is_safe(tally: Tally, unfinished: int) -> bool:
    """Whether the leader is out of reach, or so far ahead that the rest would hardly catch it."""
    first, second, *_ = [*sorted(tally.votes.values(), reverse=True), 0.0, 0.0]
    return first - second > min(unfinished, SAFE_LEAD * math.sqrt(first + second))
