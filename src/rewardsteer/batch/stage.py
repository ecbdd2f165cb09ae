"""A steerer as a stage of a Ray Data pipeline. It imports nothing of Ray."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

from rewardsteer.batch.rows import renamed
from rewardsteer.core import event_loop
from rewardsteer.core.result import Result
from rewardsteer.errors import InputError, UnavailableError
from rewardsteer.request.request import Request
from rewardsteer.steerer import Steerer


class SteererStage:
    """For `Dataset.map_batches`. `load` runs once on each worker, and returns a steerer and `generate`'s options."""

    def __init__(self, load: Callable[[], tuple[Steerer, Mapping[str, Any]]], column: str = "prompt") -> None:
        (self._steerer, self._options), self._column = load(), column
        Request.parse("?", self._options)

    async def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        import numpy as np

        if self._column not in batch:
            raise InputError(f"There is no column {self._column!r} (there are {', '.join(batch)}): pass column=.")
        results = await answer_all(self._steerer, map(self._answer, batch[self._column]))
        added = {
            "text": np.array([result.text for result in results], object),
            "reward": np.array([result.reward for result in results], float),
            "finish_reason": np.array([result.finish_reason for result in results], object),
            "result": np.array([json.dumps(result.to_dict()) for result in results], object),
        }
        return renamed(batch, added) | added

    async def _answer(self, prompt: Any) -> Result:
        try:
            request = Request.parse(prompt.tolist() if hasattr(prompt, "tolist") else prompt, self._options)
        except InputError as error:
            return Result.of_error(str(error), {}, 0)
        return await self._steerer.answer_or_error(request, fatal=(UnavailableError,))


async def answer_all(steerer: Steerer, answers: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """From another event loop than ours."""
    return await asyncio.wrap_future(event_loop.start(event_loop.at_most(steerer.concurrency, answers)))
