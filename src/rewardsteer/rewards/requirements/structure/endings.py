"""Finds a short text that completes an answer within its grammar.

llguidance cannot compare two states, so no search for the shortest is possible. What may come next stands in for the
state, and the walk takes the first byte, in an order that favours closing, which changes that.
"""

import time
from collections.abc import Container
from functools import lru_cache
from typing import TYPE_CHECKING

from rewardsteer.core.token_filter import Mask, allows
from rewardsteer.rewards.requirements.structure.syntax import consume, next_tokens

if TYPE_CHECKING:
    from llguidance import LLMatcher

CLOSERS = b"}])>"
OPEN_TEXT = 40  # Where more bytes than this may come next, the grammar is inside a string or the like.
PROBES = 40  # bytes tried at one place
PATIENCE = 48  # choices that lead nowhere new, after which a walk is taken to go in a circle
LONGEST_EXPLORED = 256  # bytes
WALK_SECONDS = 0.05  # The engine waits for a walk, and most take under a millisecond.
# Openers and escapes come last.
_OTHERS = b"#$%&*+-/=?!^_`|~ \n" + bytes(sorted(range(256), key=lambda byte: (byte < 32, byte in b"({[<\\")))
_IN_SYNTAX = CLOSERS + b"\"';,:@10aAZ" + _OTHERS
_IN_TEXT = b"\"a@\n'" + CLOSERS + b";,:." + _OTHERS


def short_ending(matcher: "LLMatcher", most: int) -> bytes | None:
    """Up to about `most` bytes that complete the text of a byte `matcher`."""
    if (ending := _walk(matcher.deep_copy(), most, explores=False)) is not None:
        return ending
    if (ending := _walk(matcher.deep_copy(), min(most, LONGEST_EXPLORED), explores=True)) is None:
        return None
    # An exploring walk may begin with a needless round, and would begin it again at every token.
    return next(ending[at:] for at in reversed(range(len(ending))) if _completes(matcher, ending[at:]))


def _walk(matcher: "LLMatcher", most: int, explores: bool) -> bytes | None:
    """One that `explores` prefers a byte that leads where it has not been."""
    deadline = time.thread_time() + WALK_SECONDS
    ending = bytearray()
    seen: set[Mask] = set()
    stale = 0
    padded = 0  # a mask that no byte changed, as inside a string that is still too short
    while not matcher.is_accepting():
        if not (step := matcher.compute_ff_bytes()):
            mask = next_tokens(matcher)
            stale = stale + (mask != padded) if mask in seen else 0
            seen.add(mask)
            step = b"" if mask == padded else _way_out(matcher, mask, seen if explores else ())
            padded = 0 if step else mask
            step = step or _options(mask)[:1]
        is_lost = len(ending) > most or (stale > PATIENCE and not explores) or time.thread_time() > deadline
        if is_lost or not step or not consume(matcher, step):
            return None
        ending += step
    return bytes(ending)


def _way_out(matcher: "LLMatcher", mask: Mask, avoided: Container[Mask]) -> bytes:
    """The first byte that changes `mask`, if possible into none of the `avoided` ones."""
    options = _options(mask)
    if options[:1] in CLOSERS and mask.bit_count() <= OPEN_TEXT:  # Nested closers all look alike.
        return options[:1]
    fallback = b""
    for byte in options:
        probe = matcher.deep_copy()
        if probe.consume_token(byte) and (after := next_tokens(probe)) != mask:
            if after not in avoided:
                return bytes([byte])
            fallback = fallback or bytes([byte])
    return fallback


def _completes(matcher: "LLMatcher", ending: bytes) -> bool:
    probe = matcher.deep_copy()
    return consume(probe, ending) and probe.is_accepting()


@lru_cache(1024)
def _options(mask: Mask) -> bytes:
    order = dict.fromkeys(_IN_TEXT if mask.bit_count() > OPEN_TEXT else _IN_SYNTAX)
    return bytes(byte for byte in order if allows(mask, byte))[:PROBES]
