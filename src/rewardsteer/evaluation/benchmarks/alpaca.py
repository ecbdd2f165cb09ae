"""AlpacaEval 2. The grader's prompt and the length-controlled rate are the official package's own."""

import importlib.resources
import logging
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from rewardsteer.backends.base import ChatReply
from rewardsteer.core.digest import digest
from rewardsteer.core.fields import fill
from rewardsteer.data.cells import Cells, read_items
from rewardsteer.data.readers import Source
from rewardsteer.data.writing import write_json
from rewardsteer.errors import InputError, import_extra, message_of
from rewardsteer.evaluation import data
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, JsonRow, Setup
from rewardsteer.evaluation.grader import Grader, GradingPrompt
from rewardsteer.evaluation.metrics import Metric, count

REFERENCES = ("reference_outputs.json", "alpaca_eval_gpt4_baseline.json")
PROMPT = "evaluators_configs/alpaca_eval_clf_gpt4_turbo/alpaca_eval_clf.txt"
INSTRUCTIONS = 805
TOP = 5  # first tokens whose probabilities the grader reports
DRAW = 1.5  # A preference runs from 1, for the reference, to 2.


class AlpacaEval(Benchmark):
    """How often a grader prefers an answer to the reference answer."""

    name = "alpaca-eval"
    is_graded = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        path = data.one_path(setup.data) if setup.data else data.hub_file("tatsu-lab/alpaca_eval", REFERENCES[1])
        source = Source(data.file_in(path, *REFERENCES) if path.is_dir() else path)
        self.items = setup.sample(read_items(source, _reference))

    def prompt(self, item: JsonRow, earlier: Sequence[str], settings: Mapping[str, Any]) -> JsonRow:
        return {"prompt": item["instruction"]}

    def check_grader(self, grader: Grader) -> None:
        item = {"instruction": "What is 2 + 2?", "output": "It is 5."}
        grader.check(self._comparison(item, "It is 4."), partial(_preference, item))

    def score(self, answers: Answers) -> dict[str, Metric]:
        texts = answers.texts()
        outputs = [
            item | {"output": text, "generator": answers.name}
            for item, text in zip(self.items, texts, strict=True)
            if text is not None
        ]
        write_json(answers.folder / "model_outputs.json", outputs)
        if self.setup.grader is None:
            return {}
        annotations = self._annotate(self.setup.grader, answers.name, texts)
        write_json(answers.folder / "annotations.json", annotations)
        return win_rates(annotations, self.notes)

    @cached_property
    def _template(self) -> list[str]:
        text = (importlib.resources.files(_official("alpaca_eval")) / PROMPT).read_text(encoding="utf-8")
        return [part.strip() for part in re.findall(r"<\|im_start\|>\w+\n(.*?)<\|im_end\|>", text, re.DOTALL)]

    def _annotate(self, grader: Grader, name: str, texts: list[str | None]) -> list[JsonRow]:
        replies = grader.ask(
            [
                None if text is None or text == item["output"] else self._comparison(item, text)
                for item, text in zip(self.items, texts, strict=True)
            ]
        )
        if any(reply and reply.thoughts for reply in replies):
            self.notes["The grader thinks first, so each verdict is a whole win or loss, and not a probability."] = None
        return [
            {
                "instruction": item["instruction"],
                "dataset": item["dataset"],
                "output_1": item["output"],
                "generator_1": item["generator"],
                "output_2": text or "",
                "generator_2": name,
                "annotator": grader.model,
                "preference": DRAW if text == item["output"] else _preference(item, reply),
            }
            for item, text, reply in zip(self.items, texts, replies, strict=True)
        ]

    def _comparison(self, item: JsonRow, text: str) -> GradingPrompt:
        first, second = (text, item["output"]) if _ours_is_first(item) else (item["output"], text)
        system, user = self._template
        return GradingPrompt(system, fill(user, {**item, "output_1": first, "output_2": second}), top=TOP)


def read_annotations(path: Path) -> dict[str, list[JsonRow]]:
    """The verdicts in a file of AlpacaEval's annotations, by the model that they are about."""
    found: dict[str, list[JsonRow]] = {}
    for row in read_items(Source(path, "preference"), _annotation):
        found.setdefault(str(row["generator_2"]), []).append(row)
    return found


def win_rates(annotations: list[JsonRow], notes: dict[str, None]) -> dict[str, Metric]:
    """The weighted and the length-controlled win rate. `notes` gains the reason if there is none of the latter."""
    wins = [None if row["preference"] is None else 100 * (row["preference"] - 1) for row in annotations]
    return {
        "win rate": Metric(wins),
        "length-controlled": Metric([_length_controlled(annotations, notes)], "whole"),
        "no verdict": count([win is None for win in wins]),
    }


def _length_controlled(annotations: list[JsonRow], notes: dict[str, None]) -> float | None:
    """The official rate. Its model holds a difficulty for each of the instructions, by position."""
    if len(annotations) != INSTRUCTIONS:
        notes[f"The length-controlled rate needs all {INSTRUCTIONS} instructions."] = None
        return None
    try:
        official = _official("alpaca_eval.metrics").get_length_controlled_winrate
        return float(official(annotations, save_weights_dir=None)["length_controlled_winrate"])
    except Exception as error:  # It fetches a file from the hub, and fits a model.
        reason = message_of(error)
        notes[f"There is no length-controlled rate, because the alpaca_eval package failed: {reason}"] = None
        return None


def _official(module: str) -> ModuleType:
    warnings.filterwarnings("ignore", module="alpaca_eval|sklearn")  # about its own code, which users cannot mend
    level = logging.root.level
    try:
        return import_extra(module, "eval", "AlpacaEval")
    finally:
        logging.root.setLevel(level)  # It turns on every library's chatter.


def _reference(cells: Cells) -> JsonRow:
    return {
        "instruction": cells.text("instruction"),
        "dataset": cells.get("dataset"),
        "output": cells.text("output"),
        "generator": cells.get("generator") or "reference",
    }


def _annotation(cells: Cells) -> JsonRow:
    if missing := [name for name in ("preference", "output_1", "output_2") if name not in cells]:
        raise InputError(f"It has no {missing[0]}: give a file of AlpacaEval's annotations.")
    try:
        value = math.nan if cells["preference"] in (None, "") else float(cells["preference"])
    except (TypeError, ValueError):
        raise InputError(f"The preference {cells['preference']!r} is not a number from 1 to 2.") from None
    value = value or DRAW  # as older files write it
    return {
        "generator_1": "reference",
        "generator_2": "model",
        **cells,
        "preference": value if 1 <= value <= 2 else None,
    }


def _ours_is_first(item: JsonRow) -> bool:
    """Whether our answer is shown first. Graders favour a position, so it is drawn, alike in every run."""
    return bool(digest(item["instruction"]) % 2)


def _preference(item: JsonRow, reply: ChatReply | None) -> float | None:
    first, second = (((reply and reply.first_odds) or {}).get(letter, 0.0) for letter in "mM")
    return 1 + (first if _ours_is_first(item) else second) / (first + second) if first + second else None
