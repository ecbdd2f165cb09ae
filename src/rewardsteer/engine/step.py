"""One forward pass: new tokens from many sequences, packed into one row."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_WINDOW = 2**30  # What a kernel is given for a layer that sees every earlier token.
IN_LONG_TEXT = 2**24  # Added to the positions of a text that is past its model's long RoPE threshold.


class TokenRun(NamedTuple):
    """Consecutive tokens of one sequence. They are the last `size` of `path`, the slots that they attend to."""

    first: int  # where the run starts among the step's tokens
    size: int
    path: NDArray[np.int32]


@dataclass
class Step:
    """The tokens of one forward pass, with where each is written and what it attends to."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)  # the slot that takes each token's key and value
    runs: list[TokenRun] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # the tokens whose logits are wanted
    anchors: set[int] = field(default_factory=set)  # slots after which recurrent layers should keep their states

    def add(self, tokens: list[int], writes: list[int], path: NDArray[np.int32], is_long: bool = False) -> None:
        """Add a run. `path` has the slots of its sequence up to and including these tokens."""
        self.runs.append(TokenRun(len(self.tokens), len(tokens), path))
        self.tokens += tokens
        self.writes += writes
        end = len(path) + is_long * IN_LONG_TEXT
        self.positions += range(end - len(tokens), end)
