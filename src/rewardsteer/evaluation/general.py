"""The measures that every benchmark has. Each is a mean over an item's turns."""

import statistics
from collections.abc import Callable
from dataclasses import replace

from rewardsteer.batch.rows import read_prompt
from rewardsteer.batch.scoring import score_all
from rewardsteer.core.conversation import Conversation
from rewardsteer.data.cells import Cells
from rewardsteer.data.readers import is_blank
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, JsonRow
from rewardsteer.evaluation.metrics import Metric, count
from rewardsteer.request.scoring import score_responses
from rewardsteer.rewards.base import Reward, WeightedSum

RESULT_COLUMNS = ("finish_reason", "thoughts")  # A metric may name these as it names the input's columns.


def length(answers: Answers) -> Metric:
    """The answers' mean number of characters."""
    return Metric(_per_item(answers, lambda row: len(row["text"])), digits=0, compared=False)


def mishaps(answers: Answers) -> dict[str, Metric]:
    """How many answers were cut off, were withheld, and failed."""
    reasons = [row["finish_reason"] for turn in answers.turns for row in turn]
    names = {"length": "cut off", "unmet": "withheld", "error": "failed"}
    return {name: count([reason == kind for reason in reasons]) for kind, name in names.items()}


def stored_reward(answers: Answers, name: str) -> Metric | None:
    """A reward as the search scored it, if it scored every answer."""
    if all(name in row["rewards"] and row["satisfied"] for _, row in _answered(answers)):
        return Metric(_per_item(answers, lambda row: row["rewards"][name]))
    return None


def scored_by(reward: Reward, high_is_bad: bool, benchmark: Benchmark, answers: Answers) -> Metric:
    """A reward's scores of the answers as their users get them."""
    total = WeightedSum(reward.terms)

    async def score(asked: JsonRow, row: JsonRow) -> tuple[int, float]:
        cells = Cells({name: row[name] for name in RESULT_COLUMNS} | asked)
        system = answers.settings.get("system") if is_blank(cells.get("system")) else cells["system"]
        conversation = Conversation.parse(read_prompt(cells, benchmark.prompt_columns), system)
        whole = replace(conversation, prefill="")  # The text has the given start in it already.
        [found] = await score_responses(whole, [row["text"]], total, high_is_bad=high_is_bad, columns=cells)
        return id(row), found.reward or 0.0

    scores = dict(score_all(score(*each) for each in _answered(answers)))
    return Metric(_per_item(answers, lambda row: scores[id(row)]))


def _answered(answers: Answers) -> list[tuple[JsonRow, JsonRow]]:
    """The input and the output of each row that did not fail."""
    turns = zip(answers.prompts, answers.turns, strict=True)
    return [(asked, row) for turn in turns for asked, row in zip(*turn, strict=True) if not row["error"]]


def _per_item(answers: Answers, value: Callable[[JsonRow], float]) -> list[float | None]:
    values = [[value(row) for row in rows if not row["error"]] for rows in zip(*answers.turns, strict=True)]
    return [statistics.fmean(own) if own else None for own in values]
