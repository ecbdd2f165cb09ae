"""Finding phrases however they are written: split, glued, accented, stretched, or spelt with look-alikes.

A text is cut into pieces: runs of letters, runs of digits, and single other characters. A phrase is there when
neighbouring pieces spell it, with any symbols between them left out. So it never begins or ends inside a plain word.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import regex

from rewardsteer.core.prose import sentence_ends
from rewardsteer.rewards.requirements.english import inflections, is_known
from rewardsteer.rewards.requirements.letters import (
    LETTER,
    LONGEST_CACHED,
    MARK,
    UNSPACED_LETTER,
    blocks,
    skeleton,
)
from rewardsteer.rewards.requirements.phrases import CACHED_BLOCKS, Phrase, Span, can_inflect
from rewardsteer.rewards.requirements.respelling import LEAST_DISTINCTIVE, is_one_word, readings_of

MAX_SKIPPED = 24  # symbols in a row between two pieces of a phrase

_APOSTROPHE = "['\u2019\u02bc]"
_ENDING = rf"(?<={LETTER}){_APOSTROPHE}(?i:s|t|d|m|ll|re|ve)(?!{LETTER})"
_MARKUP = r"(?<=</?)(?:b|i|u|s|em|strong|br|mark|code|span|su[bp])(?= ?/?>)|(?<=&)nbsp(?=;)|(?<=\\)[nrt]"
_NEW_WORD = r"(?<=\p{Ll}\p{M}*)\p{Lu}|(?<=\p{Lu})\p{Lu}\p{Ll}{2}"  # as in "ofParis" and "AIModel"
# Runs are bounded because they become keys of caches.
_PIECE = regex.compile(
    rf"{_ENDING}|{_MARKUP}|(?P<letters>{LETTER}(?:(?!{_NEW_WORD}|{_ENDING}){LETTER}|{MARK}){{0,255}})"
    rf"|(?P<digits>\d{{1,256}})|(?P<unspaced>{UNSPACED_LETTER}[\u3099\u309a\uff9e\uff9f]?)|\S",
    regex.V1,
)
# What a phrase is made of. Other punctuation only parts its words, but "C++" is not "C", nor ".NET" "net".
_PHRASE_WORD = regex.compile(
    rf"(?:(?<!\S)\.)?(?P<letters>(?:(?!{_ENDING}){LETTER}{MARK}*)+)(?:{_ENDING})?|(?P<digits>\d+(?:\.\d+)*)"
    rf"|(?P<unspaced>(?:{UNSPACED_LETTER}[\u3099\u309a]?)+)"
    r"|[[\p{S}\p{No}#%@&]--[\u2122\u2120\u00ae\u00a9`~|]]",
    regex.V1,
)
_NEXT_SENTENCE = regex.compile(r"\.\S*\s+\W*\p{Lu}")
_LAST_BREAK = regex.compile(rf"(?r)\s|{UNSPACED_LETTER}", regex.V1)

ROOT = 0
UNDECIDED = -1


class _State(NamedTuple):
    """Part of the way through a phrase."""

    node: int  # the words that are complete
    begun: str  # the start of the next word
    first: int  # the piece in which that word began


class DisguiseFinder:
    """Finds any of thousands of phrases. A text is read in blocks that are cached, so a growing one costs little."""

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        # The phrases form a tree of words, so the work does not grow with their number.
        self._children: dict[tuple[int, str], int] = {}
        self._ends: dict[int, bool] = {}  # whether the phrase has a full stop of its own
        self._words_of: defaultdict[str, set[str]] = defaultdict(set)  # by each of their forms
        for phrase in phrases:
            self._add(phrase)
        self._forms = sorted(self._words_of)
        self._longest = max(map(len, self._forms))
        self._can_begin = lru_cache(CACHED_BLOCKS)(self._can_begin_with)
        self._cached_scan = lru_cache(CACHED_BLOCKS)(self._scan)

    def find(self, text: str) -> list[Span]:
        """Every use of the phrases. Of those that begin at one place, it gives the shortest."""
        found: dict[int, int] = {}
        window = ""
        offset = 0
        for block in blocks(text):
            window += block
            spans, undecided = (self._cached_scan if len(window) <= LONGEST_CACHED else self._scan)(window)
            for start, end in spans:
                found.setdefault(offset + start, offset + end)
            window = window[undecided:]
            offset += undecided
        return [Span(*span) for span in found.items()]

    def _add(self, phrase: Phrase) -> None:
        node = ROOT
        for word, forms in _words_in(phrase):
            node = self._children.setdefault((node, word), len(self._children) + 1)
            for form in forms:
                self._words_of[form].add(word)
        self._ends[node] = self._ends.get(node, False) or "." in phrase.text

    def _can_begin_with(self, piece: str, are_letters: bool) -> bool:
        return any(any(self._advance(ROOT, reading)) for reading in readings_of(piece, are_letters))

    def _scan(self, text: str) -> tuple[list[Span], int]:
        """The phrases in `text`, and the offset from which more text could still complete one."""
        pieces = list(_PIECE.finditer(text))
        spans = []
        undecided = len(text)
        for first, piece in enumerate(pieces):
            if not self._can_begin(piece[0], piece.lastgroup == "letters"):
                continue
            end = self._walk(pieces, first)
            if end == UNDECIDED:
                undecided = min(undecided, _start_of_word(text, piece.start()))
            elif end is not None:
                spans.append(Span(piece.start(), end))
        return spans, undecided

    def _walk(self, pieces: list[regex.Match[str]], first: int) -> int | None:
        """Where a phrase that begins at this piece ends, if one does. `UNDECIDED` if the text ends first."""
        states = {_State(ROOT, "", first)}
        skipped = 0
        for index in range(first, len(pieces)):
            piece = pieces[index]
            taken = {new for state in states for new in self._take(state, pieces, index)}
            for state in taken:
                if not state.begun and state.node in self._ends and self._is_use(state.node, pieces, first, index):
                    return piece.end()
            skipped = 0 if piece.lastgroup else skipped + 1
            states = taken | states if index > first and 0 < skipped <= MAX_SKIPPED else taken
            if not states:
                return None
        return UNDECIDED

    def _take(self, state: _State, pieces: list[regex.Match[str]], index: int) -> Iterator[_State]:
        """The states that follow from reading this piece as the phrase's next letters."""
        piece = pieces[index]
        first = state.first if state.begun else index
        for reading in readings_of(piece[0], piece.lastgroup == "letters"):
            for node, begun, completed in self._advance(state.node, state.begun + reading):
                if completed is None:
                    yield _State(node, begun, first)
                elif is_one_word(piece.string[pieces[first].start() : piece.end()], completed):
                    yield _State(node, begun, index)

    def _advance(self, node: int, letters: str) -> Iterator[tuple[int, str, str | None]]:
        """Each way to read `letters` from `node`: the node reached, the letters left, and the first word completed."""
        after = bisect_right(self._forms, letters)
        if letters and after < len(self._forms) and self._forms[after].startswith(letters):
            yield node, letters, None
        for cut in range(1, min(len(letters), self._longest) + 1):
            for word in self._words_of.get(letters[:cut], ()):
                if (child := self._children.get((node, word))) is None:
                    continue
                if cut == len(letters):
                    yield child, "", word
                else:
                    yield from ((last, left, word) for last, left, _ in self._advance(child, letters[cut:]))

    def _is_use(self, node: int, pieces: list[regex.Match[str]], first: int, last: int) -> bool:
        text = pieces[first].string
        start = pieces[first].start()
        end = pieces[last].end()
        written = text[start:end]
        if _NEXT_SENTENCE.search(written) and sentence_ends(written) and not self._ends[node]:
            return False
        joints = (text[max(0, start - 1) : start + 1], text[end - 1 : end + 1])
        return len(written) >= LEAST_DISTINCTIVE or not any(map(_joins_letter_and_digit, joints))


def _words_in(phrase: Phrase) -> Iterator[tuple[str, set[str]]]:
    """The words of a phrase, each with its forms. A phrase of punctuation alone is one word."""
    words = [(each, word) for each in phrase.text.split() for word in _PHRASE_WORD.finditer(each)]
    if not any(word["letters"] or word["digits"] or word["unspaced"] for _, word in words):
        yield phrase.text, {_spelling(phrase.text)}
        return
    for around, word in words:
        plain = _spelling(word[0])
        forms = {plain}
        if phrase.inflect and word[0] == word["letters"] and can_inflect(around, word):
            forms.update(inflections(word[0]))
        # "McDonald's" is "McDonalds", but "he'll" is not "hell".
        if len(plain) > 2 and (plain[-1] == "s" or "'" in plain):
            closed = plain.replace("'", "")
            forms.update(() if is_known(closed) else (closed, f"{closed[:-1]}'{closed[-1]}"))
        yield word[0], forms


def _spelling(text: str) -> str:
    """What the pieces of `text` spell. Each is simplified by itself, as it is when a text is read."""
    return "".join(skeleton(piece[0]) for piece in _PIECE.finditer(text))


def _joins_letter_and_digit(pair: str) -> bool:
    return pair.isascii() and pair.isalnum() and not (pair.isalpha() or pair.isdigit())


def _start_of_word(text: str, offset: int) -> int:
    """The nearest place at or before `offset` from which the text is cut into the same pieces."""
    before = _LAST_BREAK.search(text, 0, offset)
    return before.end() if before else 0
