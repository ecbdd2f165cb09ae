"""The method interface."""

from dataclasses import fields, is_dataclass
from types import FunctionType
from typing import Any, ClassVar

from rewardsteer.core.sampling_params import PAPER_TEMPERATURE
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search


class Method:
    """A way to search for an answer. Write `run`; make it a dataclass to give it settings."""

    name: ClassVar[str] = ""
    needs_reward: ClassVar[bool] = True  # A request with no reward and no requirement is then refused.
    default_temperature: ClassVar[float] = PAPER_TEMPERATURE
    redraws: ClassVar[int] = 8  # more answers to draw, if its own fails a threshold or a function

    async def run(self, search: Search) -> Draft:
        """The finished answer."""
        raise NotImplementedError

    def search_size(self) -> tuple[int, int]:
        """How many sequences it keeps side by side, and at most how many tokens it tries for each that it keeps."""
        return 1, 1

    def describe(self) -> dict[str, Any]:
        """The name and settings, as a request would give them."""
        settings: dict[str, Any] = (
            {field.name: getattr(self, field.name) for field in fields(self) if field.init}
            if is_dataclass(self)
            else {}
        )
        plain = {
            key: value if isinstance(value, str | int | float | None) else _name_of(value)
            for key, value in settings.items()
        }
        return {"name": vars(type(self)).get("name") or type(self).__name__, **plain}


def _name_of(value: object) -> str:
    """A function's repr has its address, which would differ from run to run."""
    return f"{value.__module__}:{value.__qualname__}" if isinstance(value, FunctionType) else repr(value)
