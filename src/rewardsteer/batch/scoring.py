"""Scores responses that already exist, for many prompts."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rewardsteer.batch.rows import cells_of, option_columns, read_options, read_prompt
from rewardsteer.batch.work import Fields
from rewardsteer.config.scorer import Scorer
from rewardsteer.core import event_loop
from rewardsteer.data.cells import Cells
from rewardsteer.data.readers import Record, is_blank
from rewardsteer.errors import InputError, UnavailableError, message_of
from rewardsteer.request.request import Request

T = TypeVar("T")
PROMPTS_AT_ONCE = 64


def score_all(scorings: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run a scoring for each prompt, with enough at a time to fill a model's steps."""
    return event_loop.run(event_loop.at_most(PROMPTS_AT_ONCE, scorings))


@dataclass(frozen=True)
class RowScorer:
    """Rewards and requirements, set up for one file. Without a `response_column`, a chat's last turn is scored."""

    scorer: Scorer
    known_options: Sequence[str]
    prompt_columns: Sequence[str]
    response_column: str | None
    soft: bool
    concurrency: int = PROMPTS_AT_ONCE

    async def work(self, row: int, record: Record) -> Fields:
        """The row's score. A server that is down stops the job, or every later row would fail too."""
        try:
            request, response = await asyncio.to_thread(self._read, cells_of(record))
            [score] = await self.scorer.score(request, [response])
        except UnavailableError:
            raise
        except Exception as error:
            return {"error": message_of(error)}
        return score.to_dict() | {"error": None}

    def _read(self, cells: Cells) -> tuple[Request, Any]:
        prompt = read_prompt(cells, self.prompt_columns)
        if self.response_column is None:
            response = _last_answer(prompt)
            prompt = prompt[:-1]
        else:
            response = cells.get(self.response_column)
            response = _last_answer(response) if isinstance(response, list) else response
        if is_blank(response):
            raise InputError("The response is empty: fill it in, or remove the row.")
        columns = option_columns([*cells], self.known_options, self.prompt_columns)
        return Request.parse(prompt, read_options(cells, columns, self.scorer.defaults, self.soft)), response


def _last_answer(messages: object) -> object:
    match messages:
        case [*_, {"role": "assistant", "content": content}]:
            return content
    raise InputError("There is no response: the messages must end with the assistant's turn.")
