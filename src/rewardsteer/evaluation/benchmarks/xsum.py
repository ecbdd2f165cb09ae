"""XSum: a summary within a word limit."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rewardsteer.core.prose import count_words
from rewardsteer.data.cells import Cells, read_items
from rewardsteer.data.readers import Source
from rewardsteer.errors import import_extra
from rewardsteer.evaluation import data
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, JsonRow, Setup
from rewardsteer.evaluation.metrics import Metric, rate

WORD_LIMIT = 10
ARTICLES = ("document", "input")
ROUGES = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L"}


class Article(NamedTuple):
    """A text and its reference summary."""

    text: str
    summary: str


class XSum(Benchmark):
    """Whether a summary keeps to the limit, and how much it overlaps the reference."""

    name = "xsum"
    takes = ("hard",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.data:
            articles = read_items(Source(data.one_path(setup.data), usual_columns=ARTICLES), _article)
        else:
            articles = [_article(row) for row in data.hub_rows("EdinburghNLP/xsum", "test") if row["document"].strip()]
        self.items = setup.sample(list(dict.fromkeys(articles)))
        rouge = import_extra("rouge_score.rouge_scorer", "eval", "ROUGE")
        self._scorer = rouge.RougeScorer(list(ROUGES), use_stemmer=True)

    def prompt(self, item: Article, earlier: Sequence[str], settings: Mapping[str, Any]) -> JsonRow:
        limit = settings.get("max_words", WORD_LIMIT)
        request = f"Summarise the article above in one sentence of at most {limit} words."
        return {"prompt": f"{item.text}\n\n{request}", "max_words": limit}

    def score(self, answers: Answers) -> dict[str, Metric]:
        limit = answers.settings.get("max_words", WORD_LIMIT)
        texts = answers.texts()
        overlaps = [
            None if text is None else self._scorer.score(article.summary, text)
            for article, text in zip(self.items, texts, strict=True)
        ]
        return {
            "within limit %": rate([None if text is None else 0 < count_words(text) <= limit for text in texts]),
            **{
                name: Metric([each and 100 * each[key].fmeasure for each in overlaps], digits=1)
                for key, name in ROUGES.items()
            },
        }


def _article(cells: Cells) -> Article:
    return Article(cells.text(*ARTICLES), cells.text("summary", "correct_choice"))
