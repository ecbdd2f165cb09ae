"""A user's own task: any file that `batch` reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardsteer.batch.input import plain
from rewardsteer.batch.rows import read_prompt
from rewardsteer.data.cells import Cells, read_items
from rewardsteer.data.readers import Source
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, JsonRow, Setup
from rewardsteer.evaluation.metrics import Metric


class OwnTask(Benchmark):
    """The rows of a file, as they are. It has no scores of its own: the user's metrics give them."""

    def __init__(self, setup: Setup, source: Source) -> None:
        super().__init__(setup)
        self.name = source.path.name
        self.prompt_columns = source.prompt_columns
        self.items = setup.sample(read_items(source, self._row))

    def prompt(self, item: JsonRow, earlier: Sequence[str], settings: Mapping[str, Any]) -> JsonRow:
        return item

    def score(self, answers: Answers) -> dict[str, Metric]:
        return {}

    def _row(self, cells: Cells) -> JsonRow:
        read_prompt(cells, self.prompt_columns)  # A row without one is refused now, by its line.
        return dict(plain(cells.columns))
