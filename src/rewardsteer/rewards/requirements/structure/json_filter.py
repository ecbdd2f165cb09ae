"""The filter for JSON, which closes strings and lists at natural places when room runs short or the model loops."""

import re

from rewardsteer.core.prose import ends_sentence
from rewardsteer.core.tokens import Tokens
from rewardsteer.rewards.requirements.structure.grammar_filter import GrammarFilter, GrammarState

A_SENTENCE = 32  # tokens
LOOP_PROBE = 32  # bytes
SHORTEST_LOOP = 96  # bytes; a shorter run of one thing, such as zeros, may be meant
_ESCAPE = re.compile(rb"\\.")
_ENDLESS_NUMBER = re.compile(rb"(?:\d{32}|\.\d{17}|(?P<seconds>:\d\d\.\d{6}))\Z")
_ANY_BREAK = re.compile(rb'[ "]')


class JsonFilter(GrammarFilter):
    """A `GrammarFilter` for the grammar of a JSON schema."""

    def _state(self, before: Tokens, tokens: Tokens) -> GrammarState:
        return _JsonState(self, before, tokens)


class _JsonState(GrammarState):
    def _should_close(self, piece: bytes) -> bool:
        is_stuck = _ends_in_loop(self._text)
        if piece.isdigit() and (endless := _ENDLESS_NUMBER.search(self._text[-40:])):
            return is_stuck or bool(endless["seconds"]) or not self._is_in_string()
        if not (is_stuck or self._is_near_limit):
            return False
        in_string = self._is_in_string()
        if b"," in (piece.partition(b'"')[2] if in_string else piece):
            return (is_stuck or self._is_short_of(piece, A_SENTENCE // 2)) and self._can_close_container()
        if in_string and (self._ending() or b"").startswith(b'"'):
            if piece[:1].isspace():
                return is_stuck or self._is_short_of(piece, self._spare_for_string())
            return is_stuck and not _ANY_BREAK.search(self._text[-SHORTEST_LOOP:])
        return False

    def _is_in_string(self) -> bool:
        return _ESCAPE.sub(b"", self._text).count(b'"') % 2 == 1

    def _can_close_container(self) -> bool:
        return (self._ending() or b"").removeprefix(b'"')[:1] in (b"]", b"}")

    def _spare_for_string(self) -> int:
        """A few tokens for each value that must still come, and room for a sentence if the last one just ended."""
        is_between_sentences = ends_sentence(self._text[-40:].decode(errors="ignore"))
        return 4 + 6 * (self._ending() or b"").count(b":") + A_SENTENCE * is_between_sentences


def _ends_in_loop(text: bytes) -> bool:
    """Whether `text` ends with one stretch twice in a row, and has begun it a third time."""
    if len(text) < SHORTEST_LOOP or (earlier := text.rfind(text[-LOOP_PROBE:], 0, -1)) < 0:
        return False
    period = len(text) - LOOP_PROBE - earlier
    loop = text[-max(2 * period + LOOP_PROBE, SHORTEST_LOOP) :]
    return len(loop) > 2 * period and loop[period:] == loop[:-period]
