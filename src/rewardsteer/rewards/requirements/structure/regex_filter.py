"""The filter for a pattern. When the model wants to end too soon, what the pattern still lacks is written then.

Masking the end token instead would make it ramble on, since nothing tells it that a footer is due.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import dropwhile, takewhile
from typing import NamedTuple

import regex

from rewardsteer.core.prose import ends_sentence
from rewardsteer.core.token_filter import AnswerLimits, FilterState, Mask, mask_of
from rewardsteer.core.tokens import Tokens
from rewardsteer.rewards.requirements.structure.endings import short_ending
from rewardsteer.rewards.requirements.structure.grammar_filter import LONGEST_ENDING, GrammarFilter, GrammarState
from rewardsteer.rewards.requirements.structure.regex_syntax import Alternative, joined
from rewardsteer.rewards.requirements.structure.syntax import Syntax
from rewardsteer.rewards.requirements.structure.vocabulary import Parse
from rewardsteer.tokenization.chat import Chat, EncodedPrompt

A_SENTENCE = 32  # tokens
SHORT_LINE = 40  # characters
MATCH_SECONDS = 0.02  # The engine waits for these matches.
_ATTACHED = tuple(bytes([byte]) for byte in b" \t\n.,;:!?)\"'")  # An ending that starts so needs no separator.


class Tail(NamedTuple):
    """What an answer still lacks of one alternative."""

    source: str
    shortest: bytes


def syntax_of(alternatives: Sequence[Alternative | Tail]) -> Syntax:
    """The grammar of the texts that any of them matches."""
    return Syntax.of_regex("|".join(f"(?:{each.source})" for each in alternatives))


class RegexFilter(GrammarFilter):
    """A `GrammarFilter` for the alternatives of a pattern."""

    def __init__(
        self, alternatives: Sequence[Alternative], chat: Chat, prompt: EncodedPrompt, limits: AnswerLimits
    ) -> None:
        self._heads = {each: _head_pattern(each) for each in alternatives}
        self.opening = _opening(alternatives)
        # The tokens alone do not show that the model wanted to end, so a fork or a cut finds it here.
        self.tails_begun: dict[Tokens, Syntax] = {}
        super().__init__(syntax_of(alternatives), chat, prompt, limits)

    def tails(self, text: str) -> list[Tail]:
        """What `text` lacks of each alternative in which it stands between two pieces."""
        with suppress(TimeoutError):
            return [tail for each, head in self._heads.items() if (tail := self._tail(each, head, text))]
        return []

    def _state(self, before: Tokens, tokens: Tokens) -> GrammarState:
        return _RegexState(self, before, tokens)

    def _tail(self, alternative: Alternative, head: "regex.Pattern[str]", text: str) -> Tail | None:
        if (done := _pieces_in(text, head)) is None:
            return None
        lacking = joined(list(dropwhile(lambda piece: not piece.tight, alternative.pieces[done:])))
        if (shortest := _shortest(lacking.tight)) is None:
            return None
        separators = (each for each in self._separators(text, shortest) if _pieces_in(text + each, head) == done)
        separator = next(separators, "")
        source = separator.replace("\n", r"\n") + lacking.source + alternative.rest.removesuffix(r"\n?")
        return Tail(source, separator.encode() + shortest)

    def _separators(self, text: str, ending: bytes) -> list[str]:
        """What might set an ending off from `text`, best first."""
        if not text[-1:].strip() or ending.startswith(_ATTACHED):
            return []
        is_signed = "\n" in text[-SHORT_LINE:]
        usual = ("\n\n", "\n", " ") if ends_sentence(text) else ("\n", " ") if is_signed else (" ",)
        return [each for each in usual if not any(stop in each for stop in self.limits.stops)]


class _RegexState(GrammarState):
    def __init__(self, owner: RegexFilter, before: Tokens, tokens: Tokens) -> None:
        super().__init__(owner, before, tokens)
        self._owner = owner
        self._tail: Syntax | None = None
        self._tail_is_new = False
        begun = [start for start in list(owner.tails_begun) if self._generated[: len(start)] == start]
        if start := max(begun, key=len, default=None):
            self._follow(owner.tails_begun[start], self._generated[len(start) - 1 :])

    def forced(self) -> int | None:
        """An opening gets its usual tokens. Left the last one, a model that wants "lives" turns "lived" to "liveds"."""
        opening = self._owner.opening
        if len(self._text) < len(opening) and not self._parse.is_broken:
            return self._vocabulary.encode(opening[len(self._text) :])[0]
        return super().forced()

    def cues(self) -> Mask:
        if self._parse.is_complete:
            return super().cues()
        return 0 if self._tail_is_new else mask_of(self._vocabulary.end_tokens)

    def append(self, token: int) -> None:
        super().append(token)
        if self._tail and self._tail_is_new:
            self._owner.tails_begun[self._generated] = self._tail
        self._tail_is_new = False

    def ending(self, piece: bytes, most: int) -> bytes | None:
        tails = [] if self._tail else self._owner.tails((self._text + piece).decode(errors="ignore"))
        shortest = min((tail.shortest for tail in tails), key=len, default=None)
        found = super().ending(piece, most if shortest is None else len(shortest))
        if found is None and shortest is not None and super().ending(piece + shortest, 0) == b"":
            return shortest
        return found

    def _should_close(self, piece: bytes) -> bool:
        if self._tail or self._parse.is_complete or not piece[:1].isspace():
            return False
        return self._is_short_of(piece, A_SENTENCE) and ends_sentence(self._text[-40:].decode(errors="ignore"))

    def _close(self) -> FilterState | None:
        return (not self._tail and self._begin_tail()) or super()._close()

    def _follow_cue(self) -> FilterState | None:
        if self._parse.is_complete:
            return super()._close()
        self._begin_tail()
        self._tail_is_new = True
        return self

    def _avoid_stop(self, token: int, stop: bytes) -> FilterState | None:
        return (not self._tail and self._begin_tail()) or super()._avoid_stop(token, stop)

    def _begin_tail(self) -> FilterState | None:
        """Narrow the grammar to what is lacking. The model still chooses where that has a choice."""
        tails = [] if self._parse.is_complete else self._owner.tails(self._text.decode(errors="ignore"))
        if not tails or syntax_of(tails) == self._tail:
            return None
        self._follow(syntax_of(tails), ())
        self._tail_is_new = True
        return self

    def _follow(self, tail: Syntax, tokens: Tokens) -> None:
        self._tail = tail
        self._parse = Parse(tail, self._vocabulary)
        self._parse.extend(tokens)
        self._enter_position()


def _opening(alternatives: Sequence[Alternative]) -> bytes:
    """The text with which every answer starts, unless it is only a letter or two, which a word may go on from."""
    fixed = takewhile(lambda piece: len(piece.texts or ()) == 1, alternatives[0].pieces)
    text = "".join(joined(list(fixed)).texts or ()).rstrip()
    return text.encode() if len(alternatives) == 1 and len(text) > 2 else b""


def _head_pattern(alternative: Alternative) -> "regex.Pattern[str]":
    """Matches a text that ends between two pieces. Its last group says which."""
    return regex.compile("".join(rf"(?:\Z|({piece.source}))" for piece in alternative.pieces))


def _pieces_in(text: str, head: "regex.Pattern[str]") -> int | None:
    match = head.fullmatch(text, timeout=MATCH_SECONDS)
    return None if match is None else match.lastindex or 0


@lru_cache(1024)
def _shortest(tight: str) -> bytes | None:
    return short_ending(Syntax.of_regex(tight).at_start(), LONGEST_ENDING) if tight else b""
