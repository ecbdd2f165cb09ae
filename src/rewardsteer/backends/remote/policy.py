"""A policy on a server that takes token ids."""

import math
from collections.abc import Sequence

from rewardsteer.backends.base import Continuation, Row, token_by_token
from rewardsteer.backends.remote.dialect import Ask, Dialect, LogProbabilities
from rewardsteer.core import event_loop
from rewardsteer.core.decoding import Decoding, Generated, Logprobs
from rewardsteer.core.digest import digest
from rewardsteer.core.lease import CacheLease, Usage
from rewardsteer.core.tokens import Tokens
from rewardsteer.tokenization.chat import Chat

# A row goes in pieces, which the server's prefix cache joins. So streams and stop strings need no more of a dialect,
# a timeout can be short, and a retry loses little. The sizes are fixed, so that streaming does not change an answer.
FIRST_PIECE, LARGEST_PIECE = 16, 64


class RemotePolicy:
    path = ""
    reads_in_one_pass = False

    def __init__(self, dialect: Dialect, chat: Chat) -> None:
        self._dialect, self.chat = dialect, chat
        self.name, self.row_cost = dialect.name, dialect.row_cost

    async def generate(self, rows: Sequence[Row], lease: CacheLease, usage: Usage) -> list[Generated]:
        with self._dialect.client.reading("tokens and their log-probabilities"):
            return await event_loop.together(*(self._generate(row, usage) for row in rows))

    async def logprobs(
        self, continuations: Sequence[Continuation], lease: CacheLease, usage: Usage
    ) -> list[list[float]]:
        return await token_by_token(self, continuations, lease, usage)

    async def _generate(self, row: Row, usage: Usage) -> Generated:
        how, whole = row.decoding, Generated(())
        while True:
            piece = await self._piece(row.tokens + whole.tokens, how, len(whole.tokens), usage)
            whole = Generated(whole.tokens + piece.tokens, whole.logprobs + piece.logprobs)
            if (row.watch and row.watch(whole.tokens)) or how.ends_with(len(whole.tokens), whole.tokens[-1]):
                return whole

    async def _piece(self, start: Tokens, how: Decoding, done: int, usage: Usage) -> Generated:
        ask = _ask(start, how, done)
        if how.report_named and not how.temperature and ask.length == 1:  # The odds say which token it is.
            odds = await self._odds(start, how, ask.forbidden, {}, usage)
            return Generated((next(iter(odds.top)),), (odds,))
        tokens, tops = await self._dialect.continue_(ask, usage)
        if not tokens:
            raise ValueError("it gave no tokens")
        known = tops if len(tops) == len(tokens) else [{}] * len(tokens)
        end = next((at + 1 for at, token in enumerate(tokens) if token in how.end_tokens), len(tokens))
        tokens = tokens[: min(end, ask.length)]
        if not how.report_top:
            return Generated(tokens)
        each = [self._odds(start + tokens[:at], how, ask.forbidden, known[at], usage) for at in range(len(tokens))]
        found = await event_loop.together(*each)
        return Generated(tokens, tuple(found if how.temperature else map(_led_by, tokens, found)))

    async def _odds(
        self, tokens: Tokens, how: Decoding, forbidden: frozenset[int], known: LogProbabilities, usage: Usage
    ) -> Logprobs:
        """Ask for whatever `known` lacks. Forbidden tokens may take up places among the likeliest."""
        asked = how.report_top if known and not how.report_named else 0
        while asked < (needed := how.report_top + len(forbidden.intersection(_likeliest(known, asked)))):
            known, asked = await self._dialect.next_logprobs(tokens, needed, how.report_named, usage), needed
        allowed = [token for token in _likeliest(known, asked) if token not in forbidden and known[token] > -math.inf]
        named = {token: -math.inf if token in forbidden else known[token] for token in how.report_named}
        return Logprobs({token: known[token] for token in allowed[: how.report_top]}, named)


def _ask(start: Tokens, how: Decoding, done: int) -> Ask:
    size = how.max_new if how.max_new <= LARGEST_PIECE else min(FIRST_PIECE + done, LARGEST_PIECE)
    may_end = done >= how.min_new
    return Ask(
        start,
        length=min(size, (how.max_new if may_end else min(how.min_new, how.max_new)) - done),
        temperature=how.temperature,
        top_k=how.top_k,
        top_p=how.top_p,
        seed=digest(how.key, how.position + done) % 2**31,
        forbidden=how.forbidden if may_end else how.forbidden | how.end_tokens,
        end_tokens=how.end_tokens,
        top=0 if how.temperature or how.report_named else how.report_top,  # Some servers temper what they report.
    )


def _likeliest(known: LogProbabilities, count: int) -> list[int]:
    return sorted(known, key=lambda token: (-known[token], token))[:count]


def _led_by(token: int, odds: Logprobs) -> Logprobs:
    """A server breaks ties its own way, and its rounding changes with the batch. A greedy token must come first."""
    ranked = {token: max(odds.top.values())} | {other: value for other, value in odds.top.items() if other != token}
    return Logprobs(dict(list(ranked.items())[: len(odds.top)]), odds.named)
