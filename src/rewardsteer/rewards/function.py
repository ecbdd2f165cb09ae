"""A Python function as a reward."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any

from rewardsteer.errors import InputError
from rewardsteer.rewards.base import Context, Response, Reward

# Their own threads, so that a slow function holds up nothing but its search.
_threads = ThreadPoolExecutor(64, "rewardsteer-reward")


class Function(Reward):
    """`function(prompt, response)` gets the prompt as it was given: text, or a list of messages.

    With `batch`, it takes a list of responses and returns a list of scores. `bounds` are its lowest and highest score.
    """

    reads_finished = False

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        *,
        bounds: tuple[float, float] = Reward.bounds,
        batch: bool = False,
        name: str | None = None,
    ) -> None:
        if not (isinstance(bounds, tuple | list) and len(bounds) == 2 and all(isinstance(end, Real) for end in bounds)):
            raise InputError(f"bounds must be a pair of numbers such as (0, 1), not {bounds!r}.")
        if not bounds[0] <= bounds[1]:
            raise InputError(f"bounds must have the lowest score first, not {bounds!r}.")
        self._function, self._batch, self.bounds = function, batch, (float(bounds[0]), float(bounds[1]))
        self.name = name or str(getattr(function, "__name__", type(function).__name__))

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[Any]:
        prompt, texts = context.conversation.prompt, [response.text for response in responses]
        return await asyncio.get_running_loop().run_in_executor(_threads, self._call, prompt, texts)

    def _call(self, prompt: object, texts: list[str]) -> list[Any]:
        try:
            return list(self._function(prompt, texts)) if self._batch else [self._function(prompt, t) for t in texts]
        except (SystemExit, StopIteration) as error:  # Neither can cross an event loop.
            raise RuntimeError(repr(error)) from error
