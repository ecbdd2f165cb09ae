"""Kernels for the small operators between a layer's matrix products. Each stands for several of torch's."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rewardsteer.engine.cpu.compiling import Team, compiled, threads_for
from rewardsteer.engine.cpu.language import Value, Variable, loop
from rewardsteer.engine.cpu.vectors import Vectors

ROWS_A_TURN = 8
WORTH_THREADS = 40_000  # elements


def normalise(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMS normalisation over the last dimension. `weight` has the dtype of `x`."""
    x = x.contiguous()
    size = weight.numel()
    out = torch.empty_like(x)
    count = x.numel()
    kernel = _norm_kernel(x.dtype, size, epsilon)
    kernel(threads_for(count > WORTH_THREADS), x.data_ptr(), weight.data_ptr(), out.data_ptr(), count // size)
    return out


def gate(both: Tensor) -> Tensor:
    """SiLU of the first half of each row, times its second half."""
    both = both.contiguous()
    *leading, width = both.shape
    out = both.new_empty((*leading, width // 2))
    count = both.numel()
    _gate_kernel(both.dtype, width // 2)(
        threads_for(count > WORTH_THREADS), both.data_ptr(), out.data_ptr(), count // width
    )
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of `x`, [1, heads, tokens, size], by contiguous tables, [1, tokens, size]."""
    _, heads, tokens, size = x.shape
    out = x.new_empty(x.shape)
    _rotary_kernel(x.dtype, heads, size)(
        threads_for(x.numel() > WORTH_THREADS),
        x.data_ptr(),
        *x.stride()[1:3],
        cos.data_ptr(),
        sin.data_ptr(),
        out.data_ptr(),
        tokens,
    )
    return out


@contextmanager
def _each_row(team: Team, rows: Value) -> Iterator[Value]:
    with (
        team.share((rows + (ROWS_A_TURN - 1)) / ROWS_A_TURN) as turn,
        loop(turn * ROWS_A_TURN, ((turn + 1) * ROWS_A_TURN).at_most(rows)) as row,
    ):
        yield row


@functools.cache
def _norm_kernel(dtype: torch.dtype, size: int, epsilon: float) -> Callable[..., None]:
    def kernel(team: Team, x: Value, weight: Value, out: Value, rows: Value) -> None:
        vectors = Vectors(team, dtype)
        row_bytes = team.whole(size * dtype.itemsize)
        with _each_row(team, rows) as row:
            start = row * row_bytes
            squares = Variable(vectors.constant(0.0))
            with loop(start, start + row_bytes, vectors.pair_bytes) as at:
                first, second = vectors.read(x + at)
                squares.value += first * first + second * second
            scale = vectors.constant(1.0) / vectors.square_root(vectors.across(squares.value) * (1 / size) + epsilon)
            with loop(0, row_bytes, vectors.pair_bytes) as at:
                pairs = zip(vectors.read(x + start + at), vectors.read(weight + at), strict=True)
                vectors.write(out + start + at, [part * scale * factor for part, factor in pairs])

    return compiled(kernel)


@functools.cache
def _gate_kernel(dtype: torch.dtype, size: int) -> Callable[..., None]:
    def kernel(team: Team, both: Value, out: Value, rows: Value) -> None:
        vectors = Vectors(team, dtype)
        row_bytes = team.whole(size * dtype.itemsize)
        with _each_row(team, rows) as row, loop(0, row_bytes, vectors.pair_bytes) as at:
            source = both + row * row_bytes * 2 + at
            pairs = zip(vectors.read(source), vectors.read(source + row_bytes), strict=True)
            vectors.write(out + row * row_bytes + at, [part * vectors.sigmoid(part) * up for part, up in pairs])

    return compiled(kernel)


@functools.cache
def _rotary_kernel(dtype: torch.dtype, heads: int, size: int) -> Callable[..., None]:
    def kernel(
        team: Team, x: Value, head_stride: Value, token_stride: Value, cos: Value, sin: Value, out: Value, tokens: Value
    ) -> None:
        vectors = Vectors(team, dtype)
        half = size // 2 * dtype.itemsize
        with (
            _each_row(team, tokens) as token,
            loop(0, team.whole(heads)) as head,
            loop(0, team.whole(half), vectors.pair_bytes) as at,
        ):
            source = x + (head * head_stride + token * token_stride) * dtype.itemsize + at
            table = token * (2 * half) + at
            for own, other, sign in ((0, half, -1.0), (half, 0, 1.0)):
                reads = (source + own, cos + table + own, source + other, sin + table + own)
                turned = [a * c + b * s * sign for a, c, b, s in zip(*map(vectors.read, reads), strict=True)]
                vectors.write(out + (head * tokens + token) * (2 * half) + at + own, turned)

    return compiled(kernel)
