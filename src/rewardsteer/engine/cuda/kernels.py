# mypy: disable-error-code="untyped-decorator, no-untyped-def"
"""Triton kernels for attention over the pool. Their arguments are pointers, which have no Python type.

All of them read one int32 *plan*. A tile in it is four numbers: its first token, how many tokens it has, where its
sequence's slots start in the plan, and its first token's position.
"""

import triton
import triton.language as tl


@triton.jit
def _cells(Address, Like):
    return tl.multiple_of(tl.load(Address).to(tl.pointer_type(Like.dtype.element_ty)), 16)


@triton.jit
def store(K, V, Address, Writes, WIDTH: tl.constexpr, WIDTH_POW2: tl.constexpr):
    """One program writes one token's keys and values to its slot."""
    token = tl.program_id(0)
    column = tl.arange(0, WIDTH_POW2)
    real = column < WIDTH
    cell = _cells(Address, K) + tl.load(Writes + token).to(tl.int64) * (2 * WIDTH) + column
    tl.store(cell, tl.load(K + token * WIDTH + column, mask=real), mask=real)
    tl.store(cell + WIDTH, tl.load(V + token * WIDTH + column, mask=real), mask=real)


@triton.jit
def attend(
    Q,
    Out,
    LogTotal,
    Address,
    Plan,
    Tiles,
    Sinks,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MEMBERS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_POW2: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """One program: one tile, MEMBERS of the query heads of one key head, and every SPLITS-th block of the context."""
    tile = Tiles + 4 * tl.program_id(0)
    head = tl.program_id(1) % KV_HEADS
    split = tl.program_id(2)
    first_token = tl.load(tile)
    count = tl.load(tile + 1)
    path = tl.load(tile + 2)
    first_position = tl.load(tile + 3)
    lane = tl.arange(0, TILE * MEMBERS)
    dim = tl.arange(0, SIZE_POW2)[None, :]
    token = lane // MEMBERS
    member = tl.program_id(1) // KV_HEADS * MEMBERS + lane % MEMBERS
    live = (token < count) & (member < GROUP)
    row = ((first_token + token) * KV_HEADS + head) * GROUP + member
    q = tl.load(Q + row[:, None] * SIZE + dim, mask=live[:, None] & (dim < SIZE), other=0.0)
    position = (first_position + token)[:, None]
    cells = _cells(Address, Q)

    peak = tl.full([TILE * MEMBERS], -1e30, tl.float32)
    total = tl.zeros([TILE * MEMBERS], tl.float32)
    if Sinks is not None:  # A sink is one more score, with no value. Each split takes an equal part of it.
        peak = tl.load(Sinks + head * GROUP + member, mask=live, other=0.0)
        total += 1.0 / SPLITS
    out = tl.zeros([TILE * MEMBERS, SIZE_POW2], tl.float32)
    begin = tl.maximum(first_position - WINDOW + 1, 0)
    end = first_position + count
    for start in range(begin + split * BLOCK, end, SPLITS * BLOCK):
        seen = start + tl.arange(0, BLOCK)
        slots = tl.load(Plan + path + seen, mask=seen < end, other=0).to(tl.int64)
        keys_at = cells + (slots[:, None] * 2 * KV_HEADS + head) * SIZE + dim
        real = (seen < end)[:, None] & (dim < SIZE)
        scores = tl.dot(q, tl.trans(tl.load(keys_at, mask=real, other=0.0)), input_precision="ieee") * SCALE
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        visible = (seen[None, :] <= position) & (seen[None, :] > position - WINDOW)
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        values = tl.load(keys_at + KV_HEADS * SIZE, mask=real, other=0.0)
        out = out * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # A split may have seen nothing.
    part = row * SPLITS + split
    out = (out / total[:, None]).to(Out.dtype.element_ty)
    tl.store(Out + part[:, None] * SIZE + dim, out, mask=live[:, None] & (dim < SIZE))
    if SPLITS > 1:
        tl.store(LogTotal + part, peak + tl.log(total), mask=live)


@triton.jit
def merge(Parts, LogTotal, Out, SIZE: tl.constexpr, SIZE_POW2: tl.constexpr, SPLITS: tl.constexpr):
    """One program joins the splits of one head of one token."""
    row = tl.program_id(0)
    dim = tl.arange(0, SIZE_POW2)
    part = row * SPLITS + tl.arange(0, SPLITS)
    log_total = tl.load(LogTotal + part)
    weights = tl.exp(log_total - tl.max(log_total, 0))
    parts = tl.load(Parts + part[:, None] * SIZE + dim[None, :], mask=dim[None, :] < SIZE, other=0.0)
    out = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(Out + row * SIZE + dim, out.to(Out.dtype.element_ty), mask=dim < SIZE)
