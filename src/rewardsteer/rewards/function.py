"""A Python function as a reward."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rewardsteer.rewards.base import Context, Response, Reward

# Their own threads, so that a slow function holds up nothing but its search.
_threads = ThreadPoolExecutor(64, "rewardsteer-reward")


class Function(Reward):
    """`function(prompt, response)` gets the prompt as it was given: text, or a list of messages."""

    def __init__(self, function: Callable[[Any, str], float], *, name: str | None = None) -> None:
        self._function = function
        self.name = name or str(getattr(function, "__name__", type(function).__name__))

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        def call() -> list[float]:
            try:
                return [self._function(context.conversation.prompt, response.text) for response in responses]
            except (SystemExit, StopIteration) as error:  # Neither can cross an event loop.
                raise RuntimeError(repr(error)) from error

        return await asyncio.get_running_loop().run_in_executor(_threads, call)
