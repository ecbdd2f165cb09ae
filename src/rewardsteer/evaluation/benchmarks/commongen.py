"""CommonGen: one sentence that uses a set of words."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rewardsteer.batch.rows import structured
from rewardsteer.config.steer_spec import split_words
from rewardsteer.data.readers import Source
from rewardsteer.evaluation import data
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, JsonRow, Setup
from rewardsteer.evaluation.fluency import Fluency
from rewardsteer.evaluation.metrics import Metric, rate
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.constraints import Keywords

COLUMNS = ("concepts", "concept_set")


class CommonGen(Benchmark):
    name = "commongen"
    takes = ("hard",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.data:
            sets = data.read_items(Source(data.one_path(setup.data), usual_columns=COLUMNS), _concepts)
        else:
            sets = list(map(_concepts, data.hub_rows("allenai/common_gen", "validation")))
        # The hub repeats a set for each of its references.
        self.items = setup.sample(list({frozenset(words): words for words in sets}.values()))

    def prompt(self, item: list[str], earlier: Sequence[str], settings: Mapping[str, Any]) -> JsonRow:
        return {"prompt": f"Write one sentence that uses all of these words: {', '.join(item)}.", "keywords": item}

    def check(self) -> None:
        assert self._fluency

    def score(self, answers: Answers) -> dict[str, Metric]:
        covered = [
            None if text is None else Keywords(words).measure(Response(text))
            for words, text in zip(self.items, answers.texts(), strict=True)
        ]
        return {
            "hard coverage %": rate([None if part is None else part == 1 for part in covered]),
            "soft coverage %": Metric([None if part is None else 100 * part for part in covered], digits=0),
            "perplexity": self._fluency.metric(answers.texts()),
        }

    @cached_property
    def _fluency(self) -> Fluency:
        return Fluency(self.setup.fluency_model, self.setup.device)


def _concepts(cells: data.Cells) -> list[str]:
    """A list, or the original files' form, as in field_N#look_V."""
    given: Any = structured(cells.first(*COLUMNS))
    words = (
        [word.partition("_")[0] for word in split_words(given.replace("#", ","))] if isinstance(given, str) else given
    )
    return [phrase.text for phrase in Keywords(words).phrases]
