"""Pads a step to one of few fixed shapes and lays it out in one int32 buffer, the *plan*."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rewardsteer.engine.step import Step

PREFILL_TILE = 16
LONG_CONTEXT, FEW_ROWS, SPLITS = 512, 16, 4


def round_up(count: int) -> int:
    """To 8, 16, ..., 64, 80, 96, 112, 128, 160, ...: four sizes for each doubling."""
    grain = max(8, 1 << max(0, (count - 1).bit_length() - 3))
    return -(-count // grain) * grain


class Bucket(NamedTuple):
    """The plan holds, in order: tokens, positions, writes, outputs, tiles, and then every run's path."""

    tokens: int
    rows: int
    tile: int
    splits: int

    @classmethod
    def of(cls, step: Step) -> Self:
        rows = max(len(step.runs), len(step.outputs))
        if len(step.runs) < len(step.tokens):
            return cls(round_up(len(step.tokens)), max(8, 1 << (rows - 1).bit_length()), PREFILL_TILE, 1)
        # A few rows cannot fill a GPU, so their long contexts are shared out.
        split = rows <= FEW_ROWS and max(step.positions) >= LONG_CONTEXT
        return cls(round_up(rows), round_up(rows), 1, SPLITS if split else 1)

    @property
    def tiles(self) -> int:
        return self.tokens if self.tile == 1 else self.rows + self.tokens // self.tile

    @property
    def writes_at(self) -> int:
        return 2 * self.tokens

    @property
    def outputs_at(self) -> int:
        return 3 * self.tokens

    @property
    def tiles_at(self) -> int:
        return self.outputs_at + self.rows

    @property
    def paths_at(self) -> int:
        return self.tiles_at + 4 * self.tiles

    def lay_out(self, step: Step) -> NDArray[np.int32]:
        """Padding is all zeros: token 0 at position 0, written to the scratch slot, in no tile."""
        tiles, path_at = [], self.paths_at
        for first, size, path in step.runs:
            for offset in range(0, size, self.tile):
                tiles += [first + offset, min(self.tile, size - offset), path_at, len(path) - size + offset]
            path_at += len(path)
        head = np.zeros(self.paths_at, np.int32)
        starts = (0, self.tokens, self.writes_at, self.outputs_at, self.tiles_at)
        for at, values in zip(starts, (step.tokens, step.positions, step.writes, step.outputs, tiles), strict=True):
            head[at : at + len(values)] = values
        return np.concatenate([head, *(run.path for run in step.runs)])
