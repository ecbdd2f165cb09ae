"""DeAL (Huang et al. 2024) and ARGS (Khanov et al. 2024), which is DeAL without look-ahead.

The rule is `_best`. The rest decides many positions at once, with the same outcome: the *trunk* is the committed text
and its greedy continuation, and a round weighs the *rivals* of a window of its tokens, up to the first *turn*.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from rewardsteer.core.prose import ends_sentence
from rewardsteer.errors import RewardError, check_integer, check_number
from rewardsteer.methods.base import Method
from rewardsteer.methods.deal.pacing import Pacer, Plan
from rewardsteer.rewards.base import Reward
from rewardsteer.search.constrained_beam_search import dodges_limit
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

MAX_K = 128
MAX_LOOKAHEAD = 1024
# A probability or a coverage needs the first to matter. With it, a raw logit would drown the model's own voice.
BOUNDED_WEIGHT = 10.0
LOGIT_WEIGHT = 1.5


@dataclass
class CandidateToken:
    """One of the likeliest tokens at a position, and what its look-ahead scores."""

    token: int
    log_probability: float
    prior: float  # the log-probability, with noise when sampling
    rollout: Draft | None = None
    reward: float = math.nan


class Progress(NamedTuple):
    """Where the search stands after a round."""

    trunk: Draft
    done: int  # how many of its tokens are committed


@dataclass(frozen=True)
class DeAL(Method):
    """Commit the likely token whose greedy continuation scores best."""

    k: int = 5
    lookahead: int = 32
    weight: float | None = None
    name = "deal"
    default_temperature = 0.0

    def __post_init__(self) -> None:
        check_integer("k", self.k, 1, MAX_K)
        check_integer("lookahead", self.lookahead, 0, MAX_LOOKAHEAD)
        check_number("weight", 0 if self.weight is None else self.weight, 0)

    def search_size(self) -> tuple[int, int]:
        return self.k, self.k * (self.lookahead + 1)

    def weight_for(self, reward: Reward | None) -> float:
        """The weight of `reward` beside a log-probability."""
        if self.weight is not None:
            return self.weight
        return BOUNDED_WEIGHT if reward is None or all(map(math.isfinite, reward.bounds)) else LOGIT_WEIGHT

    async def run(self, search: Search) -> Draft:
        trunk = (await search.render()).fork(0, temperature=0)
        done = 0
        pacer = Pacer(self.k, self.lookahead, search.backend.row_cost, bounded=search.best_score < math.inf)
        while not (trunk.finished and done == len(trunk.tokens)):
            plan = pacer.plan(ahead=math.inf if trunk.finished else len(trunk.tokens) - done)
            try:
                trunk, done = await self._round(search, trunk, done, plan, pacer)
            except RewardError:  # It may be about text past the next turn, which the plain algorithm never sees.
                trunk, done = await self._round(search, trunk, done, Plan(1, plan.prune), pacer)
            search.commit(search.branch(trunk, done).text)
        return trunk

    def _best(self, search: Search, candidates: list[CandidateToken]) -> CandidateToken:
        """The first of the best, so ties go to the likelier token."""
        return max(candidates, key=lambda candidate: self._total(search, candidate, candidate.reward))

    def _total(self, search: Search, candidate: CandidateToken, reward: float) -> float:
        return candidate.prior + self.weight_for(search.reward) * reward

    async def _round(self, search: Search, trunk: Draft, done: int, plan: Plan, pacer: Pacer) -> Progress:
        needed = done + plan.window + (self.lookahead if plan.prune else 0)
        [trunk] = await search.extend([trunk], max(0, needed - len(trunk.tokens)), top=self.k)
        window = {
            at: self._candidates(search, trunk, at) for at in range(done, min(done + plan.window, len(trunk.tokens)))
        }
        if plan.prune:
            await self._score(search, trunk, window, upto=1)
            window = {at: self._still_in_reach(search, candidates) for at, candidates in window.items()}

        rivals = [(at, rival) for at, candidates in window.items() for rival in candidates[1:]]
        if rivals or not plan.prune:  # The trunk rides along, so that it is a window ahead next time.
            starts = [search.branch(trunk, at, (rival.token,)) for at, rival in rivals]
            trunk, *rollouts = await search.extend([trunk, *starts], self.lookahead, top=self.k)
            if not plan.prune:
                [trunk] = await search.extend([trunk], max(0, needed + self.lookahead - len(trunk.tokens)), top=self.k)
            for (_, rival), rollout in zip(rivals, rollouts, strict=True):
                rival.rollout = rollout
            await self._score(search, trunk, window, upto=self.k)

        progress = self._decide(search, trunk, window)
        pacer.observe(
            len(window), len(rivals) if plan.prune else None, progress.done - done, progress.trunk is not trunk
        )
        return progress

    def _candidates(self, search: Search, trunk: Draft, at: int) -> list[CandidateToken]:
        """The trunk's own token first. Gumbel noise makes the best score a sample from the softmax of the scores."""
        odds = trunk.odds[at]
        temperature = search.sampling.temperature
        assert odds is not None
        greedy, *rivals = (
            CandidateToken(token, value, value + (temperature and temperature * search.noise(at, token)))
            for token, value in odds.top.items()
        )
        before = search.branch(trunk, at)
        if before.in_thought:  # Rewards never see thoughts, so all that a rival could do is cut them short.
            return [greedy]
        if search.requirements.need_ending:
            rivals = [rival for rival in rivals if _is_fair(search, before, greedy.token, rival.token)]
        return [greedy, *rivals]

    def _still_in_reach(self, search: Search, candidates: list[CandidateToken]) -> list[CandidateToken]:
        greedy, *rivals = candidates
        return [
            greedy,
            *(
                r
                for r in rivals
                if self._total(search, r, search.best_score) > self._total(search, greedy, greedy.reward)
            ),
        ]

    async def _score(self, search: Search, trunk: Draft, window: dict[int, list[CandidateToken]], upto: int) -> None:
        """Score the first `upto` candidates of each position. The greedy one's rollout is a stretch of the trunk."""
        for at, (greedy, *_) in window.items():
            greedy.rollout = greedy.rollout or search.branch(trunk, at + 1 + self.lookahead)
        scored = [candidate for candidates in window.values() for candidate in candidates[:upto]]
        # Shortfalls are bounded, so by default they get a bounded reward's weight.
        penalty = 1 if self.weight is not None else BOUNDED_WEIGHT / self.weight_for(search.reward)
        standings = await search.standings([candidate.rollout for candidate in scored if candidate.rollout])
        for candidate, standing in zip(scored, standings, strict=True):
            candidate.reward = standing.reward + penalty * standing.met

    def _decide(self, search: Search, trunk: Draft, window: dict[int, list[CandidateToken]]) -> Progress:
        for at, candidates in window.items():
            best = self._best(search, candidates)
            if best is not candidates[0]:
                assert best.rollout is not None
                before = search.branch(trunk, at).text
                offset = len(before)
                taken, left = (_describe(search, each, offset) for each in (best, candidates[0]))
                search.record("turn", position=at, offset=offset, after=before[-40:], taken=taken, greedy=left)
                return Progress(best.rollout, at + 1)
        return Progress(trunk, max(window) + 1)


@dataclass(frozen=True)
class ARGS(DeAL):
    """Commit the likely token that scores best as it stands."""

    k: int = 10
    lookahead: int = field(default=0, init=False)
    weight: float | None = LOGIT_WEIGHT
    name = "args"


def _is_fair(search: Search, before: Draft, greedy: int, rival: int) -> bool:
    """Stopping in mid-sentence and joining words are no ways to meet a word limit."""
    if rival in search.backend.chat.end_tokens:
        return ends_sentence(before.text)
    wanted, taken = (search.branch(before, len(before.tokens), (token,)) for token in (greedy, rival))
    return not dodges_limit(search, wanted, taken)


def _describe(search: Search, candidate: CandidateToken, offset: int) -> dict[str, object]:
    return {
        "token": search.backend.chat.tokenizer.decode((candidate.token,)),
        "ends": candidate.token in search.backend.chat.end_tokens,
        "log_probability": candidate.log_probability,
        "reward": candidate.reward,
        "rollout": candidate.rollout.text[offset:] if candidate.rollout else "",
    }
