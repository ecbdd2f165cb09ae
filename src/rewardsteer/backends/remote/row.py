"""One row on a server, with its token filters applied here.

A row goes in pieces, which the server's prefix cache joins. So streams and stop strings need no more of a dialect, a
timeout can be short, and a retry loses little. No server can resume its own grammar or counts in the middle of an
answer, so it draws freely, and each of its tokens is checked. Where one is not allowed, that position is drawn again
from the allowed ones, which gives the distribution that a mask would.
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rewardsteer.backends.base import Row
from rewardsteer.backends.remote.dialect import Ask, Dialect, LogProbabilities
from rewardsteer.core import event_loop
from rewardsteer.core.decoding import COLDEST, Generated, Logprobs, Pick
from rewardsteer.core.digest import digest
from rewardsteer.core.filter_stack import FilterStack, draw
from rewardsteer.core.lease import Usage
from rewardsteer.core.token_filter import Mask, allows
from rewardsteer.core.tokens import Tokens

# The sizes depend on the tokens alone, so that streaming does not change an answer.
FIRST_PIECE = 16
LARGEST_PIECE = 64
AFTER_A_REDRAW = 4  # The next token may well be refused too, and the rest of its piece is then wasted.
USUAL_TOP = 20  # the most that vLLM reports by default
MOST_NAMED = 128


class Position(NamedTuple):
    """What the filters make of one position."""

    start: Tokens  # all that comes before it
    allowed: Mask
    offsets: Mapping[int, float]  # what the penalties take off the logits


class Drawn(NamedTuple):
    """A token of the server's, and whatever log-probabilities came with it."""

    token: int
    position: Position
    known: LogProbabilities


class RemoteRow:
    """The calls that continue one row."""

    def __init__(self, dialect: Dialect, row: Row, usage: Usage) -> None:
        self._dialect = dialect
        self._row = row
        self._how = row.decoding
        self._usage = usage
        self._filters = FilterStack(row.decoding, row.tokens)
        self._picks: list[Pick] = []
        self._last_redraw: int | None = None

    async def run(self) -> Generated:
        """The row's new tokens."""
        while True:
            if pick := self._filters.decide():
                self._append(pick)
            elif self._how.report_named and not self._how.temperature and self._how.max_new == 1:
                await self._draw_here()  # The report is needed anyway, and it says which token it is.
            else:
                await self._add_piece()
            if (self._row.watch and self._row.watch(self._tokens)) or self._has_ended:
                return Generated(self._tokens, tuple(pick.logprobs for pick in self._picks if pick.logprobs))

    @property
    def _tokens(self) -> Tokens:
        return tuple(pick.token for pick in self._picks)

    @property
    def _has_ended(self) -> bool:
        return self._filters.waits or self._how.ends_with(len(self._picks), self._picks[-1].token)

    def _append(self, pick: Pick) -> None:
        self._picks.append(pick)
        self._filters.append(pick.token)

    def _position(self) -> Position:
        offsets: Counter[int] = Counter()
        for penalty in self._filters.penalties():
            offsets.update({token: size for token, size in zip(penalty.tokens, penalty.offsets, strict=True) if size})
        return Position(self._row.tokens + self._tokens, self._filters.allowed(), offsets)

    async def _add_piece(self) -> None:
        """Ask for a piece, and keep its tokens up to the first that the filters would not have given."""
        first = self._position()
        tokens, tops = await self._dialect.continue_(ask := self._ask(first), self._usage)
        if not tokens:
            raise ValueError("it gave no tokens")
        kept: dict[int, Drawn] = {}
        is_refused = False
        for at, token in enumerate(tokens[: ask.length]):
            position = self._position()
            if pick := self._filters.decide():
                self._append(pick)
            elif not self._outlives_penalties(token, first.offsets, position.offsets):
                break
            elif not self._filters.accepts(token):
                is_refused = True
                break
            else:
                kept[len(self._picks)] = Drawn(token, position, tops[at] if len(tops) == len(tokens) else {})
                self._append(Pick(token))
            if self._has_ended or self._picks[-1].token != token:
                break
        if self._how.report_top:
            for index, report in zip(kept, await event_loop.together(*map(self._report, kept.values())), strict=True):
                self._picks[index] = Pick(kept[index].token, report)
        if is_refused:
            self._last_redraw = len(self._picks)
            await self._draw_here()

    def _ask(self, position: Position) -> Ask:
        how = self._how
        done = len(self._picks)
        size = how.max_new if how.max_new <= LARGEST_PIECE else min(FIRST_PIECE + done, LARGEST_PIECE)
        if self._last_redraw is not None:
            size = min(size, AFTER_A_REDRAW + done - self._last_redraw)
        factor = math.prod(penalty.factor for penalty in self._filters.penalties())
        # Some servers report after the temperature and the bias.
        reports_plainly = not (how.temperature or how.report_named or position.offsets)
        return Ask(
            position.start,
            length=min(size, (how.max_new if done >= how.min_new else min(how.min_new, how.max_new)) - done),
            temperature=how.temperature,
            top_k=how.top_k,
            top_p=how.top_p,
            seed=digest(how.key, how.position + done) % 2**31,
            forbidden=how.forbidden_after(done),
            bias={token: -size for token, size in position.offsets.items()},
            repetition_penalty=factor,
            end_tokens=how.end_tokens,
            top=how.report_top if reports_plainly else 0,
        )

    def _outlives_penalties(self, token: int, sent: Mapping[int, float], due: Mapping[int, float]) -> bool:
        """Whether a token stands that was drawn under the `sent` penalties. This is rejection sampling."""
        if any(size < sent.get(other, 0) for other, size in due.items()):
            return False
        excess = due.get(token, 0) - sent.get(token, 0)
        if not excess or self._how.temperature < COLDEST:
            return not excess
        luck = random.Random(digest(self._how.key, self._how.position + len(self._picks), token)).random()
        return luck < math.exp(-excess / self._how.temperature)

    async def _draw_here(self) -> None:
        """Draw one token from the server's log-probabilities."""
        while not (pick := self._filters.decide()):
            position = self._position()
            drawable = self._filters.drawable()
            found = await self._logprobs(position, {}, USUAL_TOP if self._how.temperature else 1)
            token = draw(_among(found, drawable), self._how, len(self._picks)).token
            if self._filters.accepts(token):
                pick = Pick(token, self._reported(found, position) if self._how.report_top else None)
                break
        self._append(pick)

    async def _report(self, drawn: Drawn) -> Logprobs:
        report = self._reported(await self._logprobs(drawn.position, drawn.known), drawn.position)
        return report if self._how.temperature else _led_by(drawn.token, report)

    def _reported(self, found: LogProbabilities, position: Position) -> Logprobs:
        allowed = _among(found, position.allowed)
        top = [token for token in _likeliest(allowed, self._how.report_top) if allowed[token] > -math.inf]
        named = {token: allowed.get(token, -math.inf) for token in self._how.report_named}
        return Logprobs({token: allowed[token] for token in top}, named)

    async def _logprobs(self, position: Position, known: LogProbabilities, least: int = 1) -> LogProbabilities:
        """Those of the likeliest allowed tokens and of the named ones, less the penalties. `known` may spare a call."""
        wanted = max(self._how.report_top, least)
        named = self._how.report_named
        if position.allowed >= 0:  # A grammar's few tokens may all be unlikely, so they are asked for by name.
            found = await self._ask_about(position, max(wanted, USUAL_TOP), (*named, *_first_of(position.allowed)))
        else:
            found = known
            asked = wanted if known and not named else 0
            needed = max(wanted, USUAL_TOP if position.offsets else 0)
            while asked < needed or not _has_enough(found, asked, wanted, position.allowed):
                asked = max(needed, wanted + sum(not allows(position.allowed, t) for t in _likeliest(found, asked)))
                found = await self._ask_about(position, asked, named)
        return {token: value - position.offsets.get(token, 0) for token, value in found.items()}

    async def _ask_about(self, position: Position, top: int, named: Iterable[int]) -> LogProbabilities:
        return await self._dialect.next_logprobs(position.start, top, tuple(dict.fromkeys(named)), self._usage)


def _has_enough(found: LogProbabilities, asked: int, wanted: int, allowed: Mask) -> bool:
    """Forbidden tokens take up places among the likeliest."""
    return asked >= wanted + sum(not allows(allowed, token) for token in _likeliest(found, asked))


def _among(logprobs: LogProbabilities, mask: Mask) -> LogProbabilities:
    return {token: value for token, value in logprobs.items() if allows(mask, token)}


def _first_of(mask: Mask) -> list[int]:
    """The lowest ids, which in most vocabularies are the single characters and the commonest tokens."""
    tokens: list[int] = []
    while mask and len(tokens) < MOST_NAMED:
        tokens.append((mask & -mask).bit_length() - 1)
        mask &= mask - 1
    return tokens


def _likeliest(logprobs: LogProbabilities, count: int) -> list[int]:
    return sorted(logprobs, key=lambda token: (-logprobs[token], token))[:count]


def _led_by(token: int, report: Logprobs) -> Logprobs:
    """A server breaks ties its own way, and its rounding changes with the batch. A greedy token must come first."""
    others = {other: value for other, value in report.top.items() if other != token}
    ranked = {token: max(report.top.values(), default=0.0)} | others
    return Logprobs(dict(list(ranked.items())[: max(1, len(report.top))]), report.named)
