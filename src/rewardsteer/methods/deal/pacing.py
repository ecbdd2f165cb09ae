"""Sizes DeAL's rounds from a fixed cost model and the search's own history, never from a clock."""

from typing import NamedTuple

WINDOWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
MAX_ROWS = 256
MEMORY = 0.85  # of the history, each round
SCORED_TAIL = 3  # tokens that a reward reads beyond the rollout itself


class Plan(NamedTuple):
    """How one round goes about its positions."""

    window: int
    prune: bool  # score the greedy rollouts first, to drop the rivals that cannot win


class Rate:
    """Events for each trial, with a first guess that fades."""

    def __init__(self, events: float, trials: float) -> None:
        self._events = events
        self._trials = trials

    def add(self, events: int, trials: int) -> None:
        """Count more trials, and let the earlier ones fade."""
        self._events = MEMORY * self._events + events
        self._trials = MEMORY * self._trials + trials

    @property
    def value(self) -> float:
        return self._events / self._trials


class Pacer:
    """Plans each round. A wide window spreads its steps over many tokens, but all past its first turn is wasted."""

    def __init__(self, k: int, lookahead: int, row_cost: float, bounded: bool) -> None:
        self._rivals = k - 1
        self._lookahead = lookahead
        self._row_cost = row_cost
        windows = [window for window in WINDOWS if window == 1 or window * self._rivals <= MAX_ROWS]
        self._plans = [Plan(window, prune) for window in windows for prune in (False, True)[: 1 + bounded]]
        self._turns = Rate(1, 6)
        self._survivors = Rate(self._rivals, 3)

    def plan(self, ahead: float) -> Plan:
        """The cheapest plan for each committed token. The trunk has `ahead` tokens past the committed ones."""
        stays = 1 - self._turns.value
        return min(self._plans, key=lambda plan: self._cost(plan, ahead) / sum(stays**n for n in range(plan.window)))

    def observe(self, positions: int, survivors: int | None, committed: int, turned: bool) -> None:
        """Learn from the round that has just ended."""
        self._turns.add(turned, committed)
        if survivors is not None:
            self._survivors.add(survivors, positions)

    def _cost(self, plan: Plan, ahead: float) -> float:
        """The cost in steps. A reward is taken to cost what the policy does for each token."""
        rivals = plan.window * (self._survivors.value if plan.prune else self._rivals)
        trunk_steps = max(0, plan.window + self._lookahead * plan.prune - ahead)
        rollout_steps = min(1, rivals) * (self._lookahead + 1)
        tokens = rivals * (2 * self._lookahead + SCORED_TAIL) + plan.window * SCORED_TAIL
        return trunk_steps + plan.prune + rollout_steps + tokens * self._row_cost
