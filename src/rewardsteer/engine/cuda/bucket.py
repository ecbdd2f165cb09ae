"""Pads a step to one of few fixed shapes and lays it out in one int32 buffer, the *plan*."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rewardsteer.engine.step import Step

PREFILL_TILE = 16
# A few rows cannot fill a GPU, so each of their long contexts is split among several programs.
LONG_CONTEXT = 512
FEW_ROWS = 16
SPLITS = 4


def round_up(count: int) -> int:
    """The next of 8, 16, ..., 64, 80, 96, 112, 128, 160, ...: four sizes for each doubling."""
    grain = max(8, 1 << max(0, (count - 1).bit_length() - 3))
    return -(-count // grain) * grain


class Bucket(NamedTuple):
    """The fixed shape of a step. Its plan holds, in order: tokens, positions, writes, outputs, tiles and paths."""

    tokens: int
    rows: int  # of logits
    tile: int  # the most tokens that one attention program takes
    splits: int

    @classmethod
    def of(cls, step: Step, max_rows: int) -> Self:
        """The smallest bucket that holds the step."""
        size = round_up(max(len(step.tokens), len(step.outputs)))
        if len(step.runs) < len(step.tokens):
            return cls(size, min(size, max_rows), PREFILL_TILE, 1)
        is_split = size <= FEW_ROWS and max(len(run.path) for run in step.runs) > LONG_CONTEXT
        return cls(size, size, 1, SPLITS if is_split else 1)

    @classmethod
    def every(cls, max_tokens: int, max_rows: int) -> list[Self]:
        """All the buckets that steps within these limits can have."""
        sizes = {round_up(count) for count in range(1, max_tokens + 1)}
        prefill = [cls(size, min(size, max_rows), PREFILL_TILE, 1) for size in sizes]
        decode = [cls(size, size, 1, 1) for size in sizes if size <= max_rows]
        return prefill + decode + [bucket._replace(splits=SPLITS) for bucket in decode if bucket.tokens <= FEW_ROWS]

    @property
    def tiles(self) -> int:
        """The most tiles that its runs can need."""
        return self.tokens if self.tile == 1 else self.rows + self.tokens // self.tile

    @property
    def writes_at(self) -> int:
        """Where the slots to write start in the plan."""
        return 2 * self.tokens

    @property
    def outputs_at(self) -> int:
        """Where the places of the wanted outputs start."""
        return 3 * self.tokens

    @property
    def tiles_at(self) -> int:
        """Where the tiles start."""
        return self.outputs_at + self.rows

    @property
    def paths_at(self) -> int:
        """Where the runs' paths start."""
        return self.tiles_at + 4 * self.tiles

    def lay_out(self, step: Step) -> NDArray[np.int32]:
        """The step's plan. Padding is all zeros: token 0 at position 0, written to the scratch slot, in no tile."""
        tiles = []
        path_at = self.paths_at
        for first, size, path in step.runs:
            for offset in range(0, size, self.tile):
                tiles += [first + offset, min(self.tile, size - offset), path_at, len(path) - size + offset]
            path_at += len(path)
        head = np.zeros(self.paths_at, np.int32)
        starts = (0, self.tokens, self.writes_at, self.outputs_at, self.tiles_at)
        for at, values in zip(starts, (step.tokens, step.positions, step.writes, step.outputs, tiles), strict=True):
            head[at : at + len(values)] = values
        return np.concatenate([head, *(run.path for run in step.runs)])
