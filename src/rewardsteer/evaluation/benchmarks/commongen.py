"""CommonGen: one sentence that uses a set of words."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardsteer.config.requirement_kinds import split_words
from rewardsteer.data.cells import Cells, read_items, structured
from rewardsteer.data.readers import Source
from rewardsteer.evaluation import data
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, JsonRow, Setup
from rewardsteer.evaluation.fluency import Fluency
from rewardsteer.evaluation.metrics import Metric, rate
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.keywords import Keywords

COLUMNS = ("concepts", "concept_set")


class CommonGen(Benchmark):
    """How many of the words an answer uses, and how fluent it is."""

    name = "commongen"
    takes = ("hard",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.data:
            sets = read_items(Source(data.one_path(setup.data), usual_columns=COLUMNS), _concepts)
        else:
            sets = list(map(_concepts, data.hub_rows("allenai/common_gen", "validation")))
        # The hub repeats a set for each of its references.
        self.items = setup.sample(list({frozenset(words): words for words in sets}.values()))
        self._fluency = Fluency(setup.fluency_model, setup.device)

    def prompt(self, item: list[str], earlier: Sequence[str], settings: Mapping[str, Any]) -> JsonRow:
        return {"prompt": f"Write one sentence that uses all of these words: {', '.join(item)}.", "keywords": item}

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


def _concepts(cells: Cells) -> list[str]:
    """A row's words, from a list or the original files' form, as in field_N#look_V."""
    given: Any = structured(cells.first(*COLUMNS))
    words = (
        [word.partition("_")[0] for word in split_words(given.replace("#", ","))] if isinstance(given, str) else given
    )
    return [phrase.text for phrase in Keywords(words).phrases]
