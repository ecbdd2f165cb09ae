"""The measures that every benchmark has. Each is a mean over an item's turns."""

import statistics
from collections.abc import Callable

from rewardsteer.core import event_loop
from rewardsteer.core.conversation import Conversation
from rewardsteer.evaluation.benchmarks.base import Answers, JsonRow
from rewardsteer.evaluation.metrics import Metric, count
from rewardsteer.rewards.base import Reward

AT_ONCE = 64


def length(answers: Answers) -> Metric:
    return Metric(_per_item(answers, lambda row: len(row["text"])), digits=0, compared=False)


def mishaps(answers: Answers) -> dict[str, Metric]:
    reasons = [row["finish_reason"] for turn in answers.turns for row in turn]
    names = {"length": "cut off", "unmet": "withheld", "error": "failed"}
    return {name: count([reason == kind for reason in reasons]) for kind, name in names.items()}


def stored_reward(answers: Answers, name: str) -> Metric | None:
    """As the search scored it, if it scored every answer."""
    if all(name in row["rewards"] and row["satisfied"] for row in _answered(answers)):
        return Metric(_per_item(answers, lambda row: row["rewards"][name]))
    return None


def scored_by(reward: Reward, answers: Answers) -> Metric:
    rows = _answered(answers)
    scoring = (reward.score_in(_conversation(row, answers), [row["text"]]) for row in rows)
    scores = dict(zip(map(id, rows), event_loop.run(event_loop.at_most(AT_ONCE, scoring)), strict=True))
    return Metric(_per_item(answers, lambda row: scores[id(row)][0]))


def _answered(answers: Answers) -> list[JsonRow]:
    return [row for turn in answers.turns for row in turn if not row["error"]]


def _conversation(row: JsonRow, answers: Answers) -> Conversation:
    return Conversation.parse(row.get("prompt") or row["messages"], answers.settings.get("system"))


def _per_item(answers: Answers, value: Callable[[JsonRow], float]) -> list[float | None]:
    values = [[value(row) for row in rows if not row["error"]] for rows in zip(*answers.turns, strict=True)]
    return [statistics.fmean(own) if own else None for own in values]
