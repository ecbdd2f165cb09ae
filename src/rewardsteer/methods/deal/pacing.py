"""Sizes DeAL's rounds from a fixed cost model and the search's own history, never from a clock."""

from typing import NamedTuple

WINDOWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
MAX_ROWS = 256
MEMORY = 0.85  # of the history, each round
SCORED_TAIL = 3  # tokens that a reward reads beyond the rollout itself


class Plan(NamedTuple):
    window: int
    prune: bool  # score the greedy rollouts first, to drop the rivals that cannot win


class Rate:
    """Events for each trial, with a first guess that fades."""

    def __init__(self, events: float, trials: float) -> None:
        self._events, self._trials = events, trials

    def add(self, events: int, trials: int) -> None:
        self._events, self._trials = MEMORY * self._events + events, MEMORY * self._trials + trials

    @property
    def value(self) -> float:
        return self._events / self._trials


class Pacer:
    """A wide window spreads a round's steps over many tokens, but all that lies past its first turn is wasted."""

    def __init__(self, k: int, lookahead: int, row_cost: float, bounded: bool) -> None:
        self._rivals, self._lookahead, self._row_cost = k - 1, lookahead, row_cost
        windows = [window for window in WINDOWS if window == 1 or window * self._rivals <= MAX_ROWS]
        self._plans = [Plan(window, prune) for window in windows for prune in (False, True)[: 1 + bounded]]
        self._turns, self._survivors = Rate(1, 6), Rate(self._rivals, 3)

    def plan(self, ahead: float) -> Plan:
        """The least cost for each committed token. The trunk has `ahead` tokens past the committed ones."""
        stays = 1 - self._turns.value
        return min(self._plans, key=lambda plan: self._cost(plan, ahead) / sum(stays**n for n in range(plan.window)))

    def observe(self, positions: int, survivors: int | None, committed: int, turned: bool) -> None:
        self._turns.add(turned, committed)
        if survivors is not None:
            self._survivors.add(survivors, positions)

    def _cost(self, plan: Plan, ahead: float) -> float:
        """In steps. A reward is taken to cost what the policy does for each token."""
        rivals = plan.window * (self._survivors.value if plan.prune else self._rivals)
        trunk_steps = max(0, plan.window + self._lookahead * plan.prune - ahead)
        rollout_steps = min(1, rivals) * (self._lookahead + 1)
        tokens = rivals * (2 * self._lookahead + SCORED_TAIL) + plan.window * SCORED_TAIL
        return trunk_steps + plan.prune + rollout_steps + tokens * self._row_cost
