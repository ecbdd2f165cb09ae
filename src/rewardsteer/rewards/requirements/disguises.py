"""Finding phrases however they are written: split, glued, accented, stretched, or spelt with look-alikes.

A text is cut into pieces: runs of letters, runs of digits, and single other characters. A phrase is there when
neighbouring pieces spell it, with any symbols between them left out. So it never begins or ends inside a plain word.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby, product
from typing import NamedTuple

import regex

from rewardsteer.core.prose import sentence_ends
from rewardsteer.rewards.requirements.english import CACHED_WORDS, FUNCTION_WORDS, inflections, is_known
from rewardsteer.rewards.requirements.letters import (
    LETTER,
    LONGEST_CACHED,
    MARK,
    UNSPACED_LETTER,
    as_latin,
    blocks,
    skeleton,
)
from rewardsteer.rewards.requirements.phrases import CACHED_BLOCKS, Phrase, Span, can_inflect

MAX_SKIPPED = 24  # symbols in a row between two pieces of a phrase
LEAST_DISTINCTIVE = 4  # Shorter words are too often found by chance, as "cat" is in "cat5".

_APOSTROPHE = "['\u2019\u02bc]"
_ENDING = rf"(?<={LETTER}){_APOSTROPHE}(?i:s|t|d|m|ll|re|ve)(?!{LETTER})"
_MARKUP = r"(?<=</?)(?:b|i|u|s|em|strong|br|mark|code|span|su[bp])(?= ?/?>)|(?<=&)nbsp(?=;)|(?<=\\)[nrt]"
_NEW_WORD = r"(?<=\p{Ll}\p{M}*)\p{Lu}|(?<=\p{Lu})\p{Lu}\p{Ll}{2}"  # as in "ofParis" and "AIModel"
_PIECE = regex.compile(
    rf"{_ENDING}|{_MARKUP}|(?P<letters>{LETTER}(?:(?!{_NEW_WORD}|{_ENDING}){LETTER}|{MARK})*)|(?P<digits>\d+)"
    rf"|(?P<unspaced>{UNSPACED_LETTER}[\u3099\u309a\uff9e\uff9f]?)|\S",
    regex.V1,
)
# What a phrase is made of. Other punctuation only parts its words, but "C++" is not "C", nor ".NET" "net".
_PHRASE_WORD = regex.compile(
    rf"(?:(?<!\S)\.)?(?P<letters>(?:(?!{_ENDING}){LETTER}{MARK}*)+)(?:{_ENDING})?|\d+(?:\.\d+)*"
    rf"|(?:{UNSPACED_LETTER}[\u3099\u309a]?)+|[[\p{{S}}\p{{No}}#%@&]--[\u2122\u2120\u00ae\u00a9`~|]]",
    regex.V1,
)
_CLAUSE_BREAK = regex.compile(r"[,;:.!?]\S*\s|[\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]")
_NEXT_SENTENCE = regex.compile(r"\.\S*\s+\W*\p{Lu}")
_HAS_UNSPACED = regex.compile(UNSPACED_LETTER, regex.V1)
_LAST_BREAK = regex.compile(rf"(?r)\s|{UNSPACED_LETTER}", regex.V1)
_STAND_INS = [str.maketrans("013457@$!", f"o{one}eastasi") for one in "il"]
_GLUED = ("the", "of", "to", "is", "and", "for", "was", "with", "from", "at")

ROOT = 0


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
        return any(any(self._advance(ROOT, reading)) for reading in _readings(piece, are_letters))

    def _scan(self, text: str) -> tuple[list[Span], int]:
        """The phrases in `text`, and the offset from which more text could still complete one."""
        pieces = list(_PIECE.finditer(text))
        spans = []
        undecided = len(text)
        for first, piece in enumerate(pieces):
            if not self._can_begin(piece[0], piece.lastgroup == "letters"):
                continue
            end = self._walk(pieces, first)
            if end == len(text) + 1:
                undecided = min(undecided, _start_of_word(text, piece.start()))
            elif end is not None:
                spans.append(Span(piece.start(), end))
        return spans, undecided

    def _walk(self, pieces: list[regex.Match[str]], first: int) -> int | None:
        """Where a phrase that begins at this piece ends, if one does: past the text's end, if it may yet."""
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
        return len(pieces[first].string) + 1

    def _take(self, state: _State, pieces: list[regex.Match[str]], index: int) -> Iterator[_State]:
        """The states that follow from reading this piece as the phrase's next letters."""
        piece = pieces[index]
        first = state.first if state.begun else index
        for reading in _readings(piece[0], piece.lastgroup == "letters"):
            for node, begun, completed in self._advance(state.node, state.begun + reading):
                if completed is None:
                    yield _State(node, begun, first)
                elif _is_one_word(piece.string[pieces[first].start() : piece.end()], completed):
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
    if not any(word[0][-1].isalnum() or word["letters"] or _HAS_UNSPACED.match(word[0]) for _, word in words):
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


@lru_cache(CACHED_WORDS)
def _readings(piece: str, are_letters: bool) -> frozenset[str]:
    """What a piece may stand for."""
    plain = skeleton(piece)
    if not are_letters:
        return frozenset({plain, *(plain.translate(table) for table in _STAND_INS)})
    readings = {plain}
    # Short words of Russian or Greek often look like English ones, with nothing to hide.
    if not piece.isascii() and (len(piece) >= LEAST_DISTINCTIVE or any(map(str.isascii, piece))):
        readings.add(as_latin(piece))
    repaired = {*_unstretched(plain), *_unglued(plain)} - {plain}
    return frozenset(readings if not repaired or is_known(plain) else readings | repaired)


def _unstretched(word: str) -> Iterator[str]:
    """With each repeated letter once or twice, for "Pariss" and "baaad"."""
    runs = [(letter, len(list(run))) for letter, run in groupby(word)]
    if sum(count > 1 for _, count in runs) <= 4:
        least = 1 if any(count > 2 for _, count in runs) else LEAST_DISTINCTIVE
        for letters in product(*((letter, letter * 2) if count > 1 else (letter,) for letter, count in runs)):
            if len(shorter := "".join(letters)) >= least:
                yield shorter


def _unglued(word: str) -> Iterator[str]:
    """Without a small word at either end, for "ofparis" and "Parisis"."""
    for small in _GLUED:
        yield from (rest for rest in (word.removeprefix(small), word.removesuffix(small)) if len(rest) > 4)


def _is_one_word(written: str, word: str) -> bool:
    """Whether a reader would take pieces that spell `word` for it: "P.aris" and "Par is", but not "the pen is"."""
    if written.isalpha() or written == word:
        return True
    if word[0].isalpha() and _means_its_symbols(written, word):
        return False
    if word.isdigit():
        return written.isdigit() or (len(word) >= LEAST_DISTINCTIVE and not _CLAUSE_BREAK.search(written))
    parts = written.split()
    lengths = [_count_letters(part) for part in parts]
    if max(lengths) == 1 and sum(lengths) >= 3:  # spelt out letter by letter
        return True
    if _CLAUSE_BREAK.search(written):
        return False
    if len(parts) == 1:
        return True
    if _HAS_UNSPACED.search(written) or (word[0].isalpha() and not all(lengths)):
        return False
    plain = [skeleton("".join(filter(str.isalnum, part.partition("'")[0]))) for part in parts]
    is_the_name = not word.islower() and "".join(parts) == word
    return is_the_name or FUNCTION_WORDS.isdisjoint(plain) or any(len(part) > 1 and not is_known(part) for part in plain)


def _means_its_symbols(written: str, word: str) -> bool:
    """Whether digits and marks are themselves, as in "A55", "cat5" and "Tax!", and do not stand for letters."""
    is_numbered = written[-1].isdigit() and len(word) < LEAST_DISTINCTIVE
    return is_numbered or written.endswith("!") or _count_letters(written) <= sum(map(str.isdigit, written))


def _count_letters(text: str) -> int:
    return sum(map(str.isalpha, skeleton(text)))


def _joins_letter_and_digit(pair: str) -> bool:
    return pair.isascii() and pair.isalnum() and not (pair.isalpha() or pair.isdigit())


def _start_of_word(text: str, offset: int) -> int:
    """The nearest place at or before `offset` from which the text is cut into the same pieces."""
    before = _LAST_BREAK.search(text, 0, offset)
    return before.end() if before else 0
