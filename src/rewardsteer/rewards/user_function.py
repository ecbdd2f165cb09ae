"""Calls a user's function, plain or async, with the columns that it names."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

from rewardsteer.core import event_loop

MAX_AWAITED = 64  # calls in progress for one batch of responses


class UserFunction:
    """`function(prompt, response, ...)` or, with `batch`, `function(prompt, responses, ...)`."""

    def __init__(self, function: Callable[..., Any], batch: bool) -> None:
        self._function = function
        self._batch = batch
        parameters = _parameters(function)
        kinds = {each.kind for each in parameters}
        named = _column_parameters(parameters, bound=function.keywords if isinstance(function, partial) else {})
        self.needed_columns = tuple(each.name for each in named if each.default is Parameter.empty)
        self._named = {each.name for each in named}
        self._taken = {each.name for each in parameters} - self._named
        # With `*args` beside it, `**kwargs` is a wrapper's way to pass arguments on, not a request for columns.
        self._takes_any = Parameter.VAR_KEYWORD in kinds and Parameter.VAR_POSITIONAL not in kinds

    @property
    def name(self) -> str:
        """The name of the function, or of the class of a callable object."""
        function = self._function.func if isinstance(self._function, partial) else self._function
        return str(getattr(function, "__name__", type(function).__name__))

    async def __call__(self, prompt: object, texts: Sequence[str], columns: Mapping[str, Any]) -> list[Any]:
        """What the function gives for each text, awaited if need be."""
        call = partial(self._function, prompt, **{key: value for key, value in columns.items() if self._takes(key)})
        if self._batch:
            returned = await _awaited(await _in_thread(lambda: call(list(texts))))
            values = await _in_thread(lambda: list(returned))  # It may be a generator, which does its work now.
        elif inspect.iscoroutinefunction(self._function):
            return await _all_awaited(map(call, texts))
        else:
            values = await _in_thread(lambda: [call(text) for text in texts])
        return await _all_awaited(values) if any(map(inspect.isawaitable, values)) else list(values)

    def _takes(self, column: str) -> bool:
        return column in self._named or (self._takes_any and column not in self._taken)


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []


def _column_parameters(parameters: list[Parameter], bound: Mapping[str, Any]) -> list[Parameter]:
    """Those after the prompt and the response, less the ones that a `partial` has `bound`."""
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    keyword = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
    return [each for each in positional[2:] + keyword if each.name not in bound]


async def _in_thread(function: Callable[[], Any]) -> Any:
    def call() -> Any:
        try:
            return function()
        except (SystemExit, StopIteration) as error:  # Neither can cross an event loop.
            raise RuntimeError(repr(error)) from error

    return await event_loop.in_user_thread(call)


async def _all_awaited(values: Iterable[Any]) -> list[Any]:
    return await event_loop.at_most(MAX_AWAITED, map(_awaited, values))


async def _awaited(value: Any) -> Any:
    while inspect.isawaitable(value):
        value = await event_loop.on_callers_loop(_without_exit(value))
    return value


async def _without_exit(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # It would stop the loop that it runs on.
        raise RuntimeError(repr(error)) from error
