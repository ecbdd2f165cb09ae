"""Training data from a job's rows: preference pairs, and the best answers for fine-tuning."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewardsteer.data.writing import json_line, replace_file
from rewardsteer.errors import InputError, check_integer, check_number

JsonRow = Mapping[str, Any]
MAX_PAIRS = 512


@dataclass(frozen=True)
class Exports:
    """Which files to write when a job ends. They are made from its output, so they may change without a new search."""

    pairs: Path | None = None
    min_margin: float | None = None
    pairs_per_prompt: int | None = None
    sft: Path | None = None
    min_reward: float | None = None

    def __post_init__(self) -> None:
        if self.min_margin is not None:
            check_number("--min-margin", self.min_margin, 0)
        if self.pairs_per_prompt is not None:
            check_integer("--pairs-per-prompt", self.pairs_per_prompt, 1, MAX_PAIRS)
        if self.min_reward is not None:
            check_number("--min-reward", self.min_reward)
        if self.pairs is None and (self.min_margin, self.pairs_per_prompt) != (None, None):
            raise InputError("--min-margin and --pairs-per-prompt need --pairs: name the file for the pairs.")
        if self.sft is None and self.min_reward is not None:
            raise InputError("--min-reward needs --sft: name the file for the best answers.")

    @property
    def paths(self) -> list[Path]:
        """The files that are asked for."""
        return [path for path in (self.pairs, self.sft) if path]

    @property
    def needs_candidates(self) -> bool:
        """Whether it asks for more than each row's one stored pair."""
        return (self.min_margin, self.pairs_per_prompt, self.sft) != (None, None, None)

    def write(self, rows: Callable[[], Iterable[JsonRow]]) -> tuple[int | None, int | None]:
        """Write the files. Returns the numbers of pairs and of examples, or None for a file that is not asked for."""

        def export(path: Path | None, items_of: Callable[[JsonRow], Iterator[JsonRow]]) -> int | None:
            lines = (json_line(item) for row in rows() for item in items_of(row))
            return replace_file(path, lines) if path else None

        return export(self.pairs, self.pairs_of), export(self.sft, self.examples_of)

    def pairs_of(self, row: JsonRow) -> Iterator[JsonRow]:
        """The best answer against the worst, then the second best against the second worst, and so on."""
        if "full_prompt" not in row:  # Version 0.1.0 kept one pair, without its scores.
            if row["pair"] and row["pair"]["rejected"] != _as_answer(row["text"], row["pair"]["prompt"]):
                yield row["pair"] | {"row": row["row"]}
            return
        ranked = _complete_answers(row)
        worst_first = [each for each in reversed(ranked) if each["text"] != row["text"]]
        for chosen, rejected in zip(ranked[: self.pairs_per_prompt or 1], worst_first, strict=False):
            margin = None if chosen["reward"] is None else chosen["reward"] - rejected["reward"]
            is_clear = margin is not None and margin > 0 and margin >= (self.min_margin or 0)
            if chosen["satisfied"] and (is_clear or not rejected["satisfied"]):
                yield {
                    "prompt": row["full_prompt"],
                    "chosen": _as_answer(chosen["text"], row["full_prompt"]),
                    "rejected": _as_answer(rejected["text"], row["full_prompt"]),
                    "row": row["row"],
                    "score_chosen": chosen["reward"],
                    "score_rejected": rejected["reward"],
                    "score_margin": margin,  # TRL's reward trainer would put a column named margin in its loss.
                }

    def examples_of(self, row: JsonRow) -> Iterator[JsonRow]:
        """The row's answer as a prompt and its completion, if it is complete and scores enough."""
        scores_enough = self.min_reward is None or (row["reward"] is not None and row["reward"] >= self.min_reward)
        if _is_complete(row) and scores_enough:
            completion = _as_answer(row["text"], row["full_prompt"])
            yield {"prompt": row["full_prompt"], "completion": completion, "row": row["row"], "score": row["reward"]}


def _complete_answers(row: JsonRow) -> list[JsonRow]:
    """The different answers that ended by themselves, ranked by requirements and then by reward, the best first."""
    distinct = {each["text"].strip(): each for each in row["candidates"] if _is_complete(each)}
    return sorted(distinct.values(), key=lambda each: (each["satisfied"], each["reward"] or 0), reverse=True)


def _is_complete(answer: JsonRow) -> bool:
    return answer["finish_reason"] == "stop" and bool(answer["text"].strip())


def _as_answer(text: str, prompt: object) -> object:
    """An answer in TRL's format: text after a text, and a message after messages."""
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
