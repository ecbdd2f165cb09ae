"""Generation for rows whose token filters need the model's help along the way, as a choice does after a thought."""

from collections.abc import Sequence
from dataclasses import replace

from rewardsteer.backends.base import Backend, Row
from rewardsteer.core.decoding import Generated
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.core.tokens import Tokens


async def generate_prepared(backend: Backend, rows: Sequence[Row], lease: CacheLease, usage: Usage) -> list[Generated]:
    """`Backend.generate`, which first lets the rows' filters prepare, and goes on with any row that paused for one."""
    for row in rows:
        await _prepare(row)
    generated = await backend.generate(rows, lease, usage) if rows else []
    paused = {}
    for index, (row, (tokens, _)) in enumerate(zip(rows, generated, strict=True)):
        is_short = row.decoding.filters and tokens and not row.decoding.ends_with(len(tokens), tokens[-1])
        if is_short and await _prepare(rest := _continued(row, tokens)):
            paused[index] = rest
    if paused:
        rests = await generate_prepared(backend, list(paused.values()), lease, usage)
        for index, more in zip(paused, rests, strict=True):
            start = generated[index]
            generated[index] = Generated(start.tokens + more.tokens, start.logprobs + more.logprobs)
    return generated


async def _prepare(row: Row) -> bool:
    answer = row.tokens[len(row.tokens) - row.decoding.position :] if row.decoding.filters else ()
    return any([await each.prepare(answer) for each in row.decoding.filters])


def _continued(row: Row, tokens: Tokens) -> Row:
    how = row.decoding
    watch = row.watch
    count = len(tokens)
    rest = replace(how, max_new=how.max_new - count, min_new=how.min_new - count, position=how.position + count)
    return Row(row.tokens + tokens, rest, watch and (lambda more: watch(tokens + more)))
