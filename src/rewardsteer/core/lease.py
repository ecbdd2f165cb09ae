"""A search's claim on the models' caches, and its count of tokens."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self


@dataclass
class Usage:
    """Tokens that went through a model, and tokens that a cache spared it."""

    computed: int = 0
    reused: int = 0


@dataclass(eq=False)
class CacheLease:
    """One search's claim on the models. Older searches keep their memory first; closing gives all of it back."""

    number: int = field(default_factory=itertools.count().__next__)
    policy: Usage = field(default_factory=Usage)
    reward: Usage = field(default_factory=Usage)
    releases: set[Callable[["CacheLease"], None]] = field(default_factory=set)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self.releases:
            self.releases.pop()(self)
