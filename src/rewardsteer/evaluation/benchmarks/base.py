"""The benchmark interface."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from rewardsteer.data.readers import PROMPT_COLUMNS, column_key
from rewardsteer.errors import check_integer
from rewardsteer.evaluation.grader import Grader
from rewardsteer.evaluation.metrics import Metric

T = TypeVar("T")
JsonRow = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """What a benchmark is given, the same for all runs."""

    data: Sequence[Path] = ()  # empty for the public source
    limit: int | None = None
    grader: Grader | None = None
    fluency_model: str = "openai-community/gpt2"
    device: str | None = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            check_integer("--limit", self.limit, 1, 10**9)

    def sample(self, items: Sequence[T]) -> list[T]:
        """`limit` of the items, in their order. They are the same random ones each time."""
        count = min(self.limit or len(items), len(items))
        return [items[index] for index in sorted(random.Random(0).sample(range(len(items)), count))]


class Answers(NamedTuple):
    """What one run answered."""

    name: str
    folder: Path
    settings: Mapping[str, Any]
    prompts: list[list[JsonRow]]  # the batch input of each turn, with a row for each item
    turns: list[list[JsonRow]]  # and its output

    def texts(self, turn: int = 0) -> list[str | None]:
        """The answers of one turn, with None where a row failed. A withheld one is empty, as its user finds it."""
        return [None if row["error"] else row["text"] for row in self.turns[turn]]


class Benchmark:
    """A set of items, the prompts that they make, and the scoring of their answers."""

    name: str
    turns: ClassVar[int] = 1
    takes: ClassVar[tuple[str, ...]] = ()  # which of the options that only some benchmarks have
    is_graded: ClassVar[bool] = False
    items: Sequence[Any]
    prompt_columns: Sequence[str] = PROMPT_COLUMNS

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.notes: dict[str, None] = {}

    def prompt(self, item: Any, earlier: Sequence[str], settings: Mapping[str, Any]) -> JsonRow:
        """The batch row for the turn that follows the `earlier` answers."""
        raise NotImplementedError

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns in its batch rows."""
        return [*{column_key(name): None for item in self.items for name in self.prompt(item, [], {})}]

    def check_grader(self, grader: Grader) -> None:
        """Fail now if this grader would give no verdicts."""

    def score(self, answers: Answers) -> dict[str, Metric]:
        """A run's metrics, the headline first. Files in the benchmark's own formats go to the run's folder."""
        raise NotImplementedError
