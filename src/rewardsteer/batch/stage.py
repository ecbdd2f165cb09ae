"""A steerer as a stage of a Ray Data pipeline. It imports nothing of Ray."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from rewardsteer.batch.output import renamed
from rewardsteer.core import event_loop
from rewardsteer.core.result import Result
from rewardsteer.data.cells import Cells
from rewardsteer.errors import InputError, UnavailableError
from rewardsteer.request.options import CheckedOptions
from rewardsteer.request.request import Request
from rewardsteer.steerer import Steerer


class SteererStage:
    """A stage for `Dataset.map_batches` that answers the prompts in `column`.

    `load` runs once on each worker, and returns a steerer and the options of `generate`.
    """

    def __init__(self, load: Callable[[], tuple[Steerer, Mapping[str, Any]]], column: str = "prompt") -> None:
        self._steerer, self._options = load()
        self._column = column
        CheckedOptions.parse(self._options)

    async def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The batch, with columns for its results."""
        import numpy as np

        if self._column not in batch:
            raise InputError(f"There is no column {self._column!r} (there are {', '.join(batch)}): pass column=.")
        rows = (dict(zip(batch, map(_native, values), strict=True)) for values in zip(*batch.values(), strict=True))
        results = await event_loop.at_most(self._steerer.concurrency, map(self._answer, rows))
        added = {
            "text": np.array([result.text for result in results], object),
            "reward": np.array([result.reward for result in results], float),
            "finish_reason": np.array([result.finish_reason for result in results], object),
            "result": np.array([json.dumps(result.to_dict()) for result in results], object),
        }
        return renamed(batch, added) | added

    async def _answer(self, row: dict[str, Any]) -> Result:
        try:
            request = Request.parse(row[self._column], {"columns": Cells(row), **self._options})
        except InputError as error:
            return Result.of_error(str(error), {}, 0)
        return await self._steerer.answer_or_error(request, fatal=(UnavailableError,))


def _native(value: Any) -> Any:
    """A NumPy value as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value
