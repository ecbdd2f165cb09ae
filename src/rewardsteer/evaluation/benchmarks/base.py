"""The benchmark interface."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from rewardsteer.evaluation.grader import Grader
from rewardsteer.evaluation.metrics import Metric

T = TypeVar("T")
JsonRow = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    data: Sequence[Path] = ()  # empty for the public source
    limit: int | None = None
    grader: Grader | None = None
    fluency_model: str = "openai-community/gpt2"
    device: str | None = None

    def sample(self, items: Sequence[T]) -> list[T]:
        """The same random ones each time, in their order."""
        count = min(self.limit or len(items), len(items))
        return [items[index] for index in sorted(random.Random(0).sample(range(len(items)), count))]


class Answers(NamedTuple):
    """What one run answered."""

    name: str
    folder: Path
    settings: Mapping[str, Any]
    turns: list[list[JsonRow]]  # the batch output of each turn, with a row for each item

    def texts(self, turn: int = 0) -> list[str | None]:
        """None where the row failed. A withheld answer is empty, as its user would find it."""
        return [None if row["error"] else row["text"] for row in self.turns[turn]]


class Benchmark:
    name: ClassVar[str]
    turns: ClassVar[int] = 1
    takes: ClassVar[tuple[str, ...]] = ()  # which of the options that only some benchmarks have
    is_graded: ClassVar[bool] = False
    items: Sequence[Any]

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.notes: dict[str, None] = {}

    def prompt(self, item: Any, earlier: Sequence[str], settings: Mapping[str, Any]) -> JsonRow:
        """The batch row for the turn that follows the `earlier` answers."""
        raise NotImplementedError

    def check(self) -> None:
        """Fail now if scoring would."""

    def score(self, answers: Answers) -> dict[str, Metric]:
        """The headline comes first. Files in the benchmark's own formats go to the run's folder."""
        raise NotImplementedError
