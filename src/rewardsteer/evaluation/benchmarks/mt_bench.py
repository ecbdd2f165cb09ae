"""MT-Bench, with FastChat's single-answer grading and its file formats."""

import re
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rewardsteer.core.digest import digest
from rewardsteer.core.fields import fill
from rewardsteer.data.cells import Cells, read_items
from rewardsteer.data.readers import Source
from rewardsteer.data.writing import json_line, replace_file
from rewardsteer.errors import InputError
from rewardsteer.evaluation import data
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, JsonRow, Setup
from rewardsteer.evaluation.grader import Grader, GradingPrompt
from rewardsteer.evaluation.metrics import Metric, count

PUBLIC = "lm-sys/FastChat/main/fastchat/llm_judge/data"
FILES = {  # where FastChat keeps each, and where a folder may
    "mt_bench/question.jsonl": ("question.jsonl", "mt_bench/question.jsonl"),
    "judge_prompts.jsonl": ("judge_prompts.jsonl", "../judge_prompts.jsonl"),
    "mt_bench/reference_answer/gpt-4.jsonl": (
        "reference_answers.jsonl",
        "reference_answer/gpt-4.jsonl",
        "mt_bench/reference_answer/gpt-4.jsonl",
    ),
}
TEMPERATURES = {"writing": 0.7, "roleplay": 0.7, "stem": 0.1, "humanities": 0.1}
TEMPERATURES |= dict.fromkeys(("extraction", "math", "coding", "reasoning"), 0.0)
WITH_REFERENCE = ("math", "reasoning", "coding")
VERDICT_TOKENS = 2048
UNPARSED = -1  # FastChat's score for a verdict without a rating


class MtBench(Benchmark):
    """A grader's ratings, from 1 to 10, of two turns of dialogue."""

    name = "mt-bench"
    turns = 2
    is_graded = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        questions, prompts, references = (self._source(public, names) for public, names in FILES.items())
        self.items = setup.sample(read_items(questions, _question))
        self._prompts = dict(read_items(prompts, _judge_prompt))
        self._references = dict(read_items(references, _reference))
        for item in self.items:
            if item["category"] in WITH_REFERENCE and item["question_id"] not in self._references:
                raise InputError(f"{references.path} has no answer to question {item['question_id']}: add it.")
            if missing := {_prompt_name(item, turn) for turn in (0, 1)} - self._prompts.keys():
                raise InputError(f"{prompts.path} has no prompt named {min(missing)}: use FastChat's file.")

    def prompt(self, item: JsonRow, earlier: Sequence[str], settings: Mapping[str, Any]) -> JsonRow:
        said = [item["turns"][0], *(text for answer in earlier for text in (answer, item["turns"][1]))]
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
        own = {} if "temperature" in settings else {"temperature": TEMPERATURES.get(item["category"], 0.7)}
        return {"question_id": item["question_id"], "messages": messages, **own}

    def check_grader(self, grader: Grader) -> None:
        system, template = self._prompts.get("single-v1") or next(iter(self._prompts.values()))
        user = fill(template, {"question": "What is 2 + 2?", "answer": "It is 4.", "ref_answer_1": "4"})
        grader.check(GradingPrompt(system, user, VERDICT_TOKENS), lambda reply: read_rating(reply.text))

    def score(self, answers: Answers) -> dict[str, Metric]:
        said = list(zip(answers.texts(0), answers.texts(1), strict=True))
        lines = [
            _answer(item, answers.name, turns)
            for item, turns in zip(self.items, said, strict=True)
            if None not in turns
        ]
        _write(answers, f"model_answer/{answers.folder.name}.jsonl", lines)
        return self._summary(self._grade(self.setup.grader, answers, said)) if self.setup.grader else {}

    def _source(self, public: str, names: Sequence[str]) -> Source:
        if not self.setup.data:
            return Source(data.github_file(f"{PUBLIC}/{public}"), format="jsonl")
        path = data.one_path(self.setup.data)
        if path.is_file() and "question.jsonl" in names:
            return Source(path)
        return Source(data.file_in(path.parent if path.is_file() else path, *names))

    def _grade(
        self, grader: Grader, answers: Answers, said: Sequence[Sequence[str | None]]
    ) -> list[list[float | None]]:
        """Each item's rating for each turn."""
        asked = [
            (item, turn, self._ask(item, turn, own))
            for item, own in zip(self.items, said, strict=True)
            for turn in (0, 1)
        ]
        replies = grader.ask([question for *_, question in asked])
        ratings = [read_rating(reply.text) if reply else None for reply in replies]
        judgments = [
            {
                "question_id": item["question_id"],
                "model": answers.folder.name,
                "judge": [grader.model, _prompt_name(item, turn)],
                "user_prompt": question.user,
                "judgment": reply.text if reply else "",
                "score": UNPARSED if rating is None else rating,
                "turn": turn + 1,
                "tstamp": time.time(),
            }
            for (item, turn, question), reply, rating in zip(asked, replies, ratings, strict=True)
            if question
        ]
        _write(answers, "model_judgment/single.jsonl", judgments)
        return [ratings[at : at + 2] for at in range(0, len(ratings), 2)]

    def _ask(self, item: JsonRow, turn: int, said: Sequence[str | None]) -> GradingPrompt | None:
        if None in said[: turn + 1]:
            return None
        parts = {"question": item["turns"], "answer": said, "ref_answer": self._references.get(item["question_id"], ())}
        fields = {f"{name}_{at}": text or "" for name, texts in parts.items() for at, text in enumerate(texts, 1)}
        system, template = self._prompts[_prompt_name(item, turn)]
        user = fill(template, fields | {"question": fields["question_1"], "answer": fields["answer_1"]})
        return GradingPrompt(system, user, VERDICT_TOKENS)

    def _summary(self, ratings: list[list[float | None]]) -> dict[str, Metric]:
        """The mean over verdicts, as in FastChat. Its interval resamples questions, whose turns go together."""
        parsed = [[rating for rating in own if rating is not None] for own in ratings]

        def mean(category: str | None = None) -> Metric:
            means = [
                statistics.fmean(own) if own and category in (None, item["category"]) else None
                for item, own in zip(self.items, parsed, strict=True)
            ]
            return Metric(means, weights=[len(own) for own in parsed], detail=category is not None)

        return {
            "score": mean(),
            **{f"turn {turn + 1}": Metric([own[turn] for own in ratings]) for turn in (0, 1)},
            "no verdict": count([2 - len(own) for own in parsed]),
            **{name: mean(name) for name in dict.fromkeys(item["category"] for item in self.items)},
        }


def read_rating(verdict: str) -> float | None:
    """The rating in a verdict, written as [[7]] or [7]."""
    found = re.search(r"\[\[(\d+\.?\d*)\]\]", verdict) or re.search(r"\[(\d+\.?\d*)\]", verdict)
    return float(found[1]) if found and 0 <= float(found[1]) <= 10 else None


def _prompt_name(item: JsonRow, turn: int) -> str:
    return f"single{'-math' if item['category'] in WITH_REFERENCE else ''}-v1{'-multi-turn' if turn else ''}"


def _two_texts(turns: Any) -> list[str]:
    if not isinstance(turns, list) or len(turns) != 2 or not all(isinstance(text, str) for text in turns):
        raise InputError("Its turns must be a list of two texts.")
    return turns


def _question(cells: Cells) -> JsonRow:
    turns = _two_texts(cells.first("turns", "prompt"))
    category = cells.text("category").strip().casefold()
    return {"question_id": cells.first("question_id", "prompt_id"), "category": category, "turns": turns}


def _judge_prompt(cells: Cells) -> tuple[str, tuple[str, str]]:
    return cells.text("name"), (cells.text("system_prompt"), cells.text("prompt_template"))


def _reference(cells: Cells) -> tuple[Any, list[str]]:
    match cells.first("choices"):
        case [{"turns": turns}, *_]:
            return cells.first("question_id"), _two_texts(turns)
    raise InputError('Its choices must be like [{"turns": ["...", "..."]}].')


def _answer(item: JsonRow, name: str, turns: Sequence[str | None]) -> JsonRow:
    return {
        "question_id": item["question_id"],
        "answer_id": f"{digest(name, item['question_id'], turns):016x}",
        "model_id": name,
        "choices": [{"index": 0, "turns": turns}],
        "tstamp": time.time(),
    }


def _write(answers: Answers, name: str, rows: list[JsonRow]) -> None:
    (answers.folder / name).parent.mkdir(exist_ok=True)
    replace_file(answers.folder / name, map(json_line, rows))
