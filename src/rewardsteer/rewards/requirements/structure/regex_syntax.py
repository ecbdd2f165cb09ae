"""Translates a Python pattern, found anywhere in an answer, into a grammar of whole answers."""

import importlib
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

MOST_TEXTS = 64
MOST_ALTERNATIVES = 32
ANYTHING = "(?s:.*?)"
_PROPERTY = re.compile(r"\\\\|\\[pP]\{[\w=]+\}")
_STAND_IN = 0x10FF00  # Private characters take the place of \p{...} while Python's parser reads the pattern.
_REGEX_MODULE_ONLY = re.compile(r"\[:\^?[a-z]+:\]|\{[\d<=]*[eids]\b")
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w", "NOT_DIGIT": r"\D", "NOT_SPACE": r"\S", "NOT_WORD": r"\W"}
_ASCII_CATEGORIES = {"DIGIT": "0-9", "SPACE": r" \t-\r", "WORD": "0-9A-Za-z_"}

_parser: Any = importlib.import_module("re._parser")  # Python has no public parser for its patterns.


class Piece(NamedTuple):
    """Part of a pattern, written so that both llguidance and the regex module read it."""

    source: str  # Its repeats are lazy, so that a match gets through it as early as it can.
    tight: str  # the same with every repeat at its fewest
    texts: tuple[str, ...] | None = None  # all that it matches, if they are few


class Alternative(NamedTuple):
    """One way for a whole answer to match: its `pieces` in turn, and then what `rest` allows."""

    pieces: tuple[Piece, ...]
    rest: str

    @property
    def is_open_at_start(self) -> bool:
        """Whether any text may come before the match."""
        return self.pieces[:1] == (_OPEN_START,)

    @property
    def source(self) -> str:
        """The pattern of the whole answers."""
        return joined(self.pieces).source + self.rest


class _Item(NamedTuple):
    kind: str
    argument: Any
    flags: int


class _InexpressibleError(Exception):
    pass


_OPEN_START = Piece(ANYTHING, "")


def alternatives_of(pattern: str) -> list[Alternative]:
    """The ways to match `pattern`. There are none if it needs more than a grammar can do, as a look-around does."""
    if _REGEX_MODULE_ONLY.search(pattern):
        return []
    translator = _Translator()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _parser.parse(_PROPERTY.sub(translator.stand_in_for, pattern))
        return [each for items in _spread(_items(tree, tree.state.flags)) for each in translator.alternatives(items)]
    except (re.error, ValueError, OverflowError, RecursionError, _InexpressibleError):
        return []


def joined(pieces: Sequence[Piece]) -> Piece:
    """The pieces one after another."""
    texts = None
    if math.prod(len(piece.texts) if piece.texts else math.inf for piece in pieces) <= MOST_TEXTS:
        texts = tuple(map("".join, product(*(piece.texts or () for piece in pieces))))
    return Piece("".join(piece.source for piece in pieces), "".join(piece.tight for piece in pieces), texts)


def either(pieces: Sequence[Piece]) -> Piece:
    """Any one of the pieces."""
    texts = tuple(text for piece in pieces for text in piece.texts or ())
    is_listed = all(piece.texts for piece in pieces) and len(texts) <= MOST_TEXTS
    source = "|".join(piece.source for piece in pieces)
    tight = "|".join(piece.tight for piece in pieces)
    return Piece(f"(?:{source})", f"(?:{tight})", texts if is_listed else None)


def _items(nodes: Any, flags: int) -> Iterator[_Item]:
    """The nodes of a sequence, with groups dissolved."""
    for operation, argument in nodes:
        if str(operation) == "SUBPATTERN":
            _, added, removed, inner = argument
            yield from _items(inner, (flags | added) & ~removed)
        else:
            yield _Item(str(operation), argument, flags)


def _spread(items: Iterator[_Item]) -> list[list[_Item]]:
    """A sequence for each branch that holds an anchor, so that anchors stand at the ends."""
    sequences: list[list[_Item]] = [[]]
    for item in items:
        ways = [[item]]
        if item.kind == "BRANCH":
            branches = [way for branch in item.argument[1] for way in _spread(_items(branch, item.flags))]
            # Python's parser moves what branches share in front of them, which leaves equal ones empty.
            if not any(branches) or any(each.kind == "AT" for way in branches for each in way):
                ways = branches
        if len(sequences) * len(ways) > MOST_ALTERNATIVES:
            raise _InexpressibleError
        sequences = [start + way for start in sequences for way in ways]
    return sequences


def _anchor(item: _Item | None) -> str:
    if item is None or item.kind != "AT":
        return ""
    name = str(item.argument).removeprefix("AT_")
    return f"LINE_{name}" if item.flags & re.MULTILINE and name in ("BEGINNING", "END") else name


class _Translator:
    def __init__(self) -> None:
        self._properties: dict[int, str] = {}

    def stand_in_for(self, match: re.Match[str]) -> str:
        if match[0] == "\\\\":
            return match[0]
        self._properties[code := _STAND_IN + len(self._properties)] = match[0]
        return chr(code)

    def alternatives(self, items: list[_Item]) -> list[Alternative]:
        first = _anchor(items[0] if items else None)
        last = _anchor(items[-1] if items else None)
        is_anchored = first in ("BEGINNING", "BEGINNING_STRING", "LINE_BEGINNING")
        # Python's $ lets one newline follow, which a model may well write after a footer.
        rests = {"END": "" if is_anchored else r"\n?", "END_STRING": "", "LINE_END": rf"(?:\n{ANYTHING})?"}
        inner = items[is_anchored : len(items) - (last in rests)]
        pieces = tuple(self._piece(item) for item in inner if _anchor(item) != "BOUNDARY")
        rest = rests.get(last, rf"(?:\W{ANYTHING})?" if last == "BOUNDARY" else ANYTHING)
        starts: list[tuple[Piece, ...]] = [()] if is_anchored else [(_OPEN_START,)]
        if first == "LINE_BEGINNING":
            starts.append((_OPEN_START, Piece(r"\n", r"\n", ("\n",))))
        return [Alternative(start + pieces, rest) for start in starts]

    def _sequence(self, nodes: Any, flags: int) -> Piece:
        """A word boundary is left to the final check."""
        return joined([self._piece(item) for item in _items(nodes, flags) if _anchor(item) != "BOUNDARY"])

    def _piece(self, item: _Item) -> Piece:
        kind, argument, flags = item
        if kind == "BRANCH":
            return either([self._sequence(branch, flags) for branch in argument[1]])
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            return _repeated(self._sequence(argument[2], flags), argument[0], argument[1])
        if kind == "ANY":
            source = "(?s:.)" if flags & re.DOTALL else r"[^\n]"
            return Piece(source, source)
        members = {"LITERAL": [("LITERAL", argument)], "NOT_LITERAL": [("NEGATE", None), ("LITERAL", argument)]}
        if kind not in (*members, "IN"):
            raise _InexpressibleError
        return self._character_class([(str(name), value) for name, value in members.get(kind, argument)], flags)

    def _character_class(self, members: list[tuple[str, Any]], flags: int) -> Piece:
        source = "[" + "".join(self._member(name, value, flags) for name, value in members) + "]"
        source = f"(?i:{source})" if flags & re.IGNORECASE else source
        spans = [value if name == "RANGE" else (value, value) for name, value in members]
        is_plain = all(name in ("LITERAL", "RANGE") and value not in self._properties for name, value in members)
        if is_plain and sum(high + 1 - low for low, high in spans) <= MOST_TEXTS:
            return Piece(source, source, tuple(chr(code) for low, high in spans for code in range(low, high + 1)))
        return Piece(source, source)

    def _member(self, name: str, value: Any, flags: int) -> str:
        if name == "CATEGORY":
            known = _ASCII_CATEGORIES if flags & re.ASCII else _CATEGORIES
            if (category := str(value).removeprefix("CATEGORY_")) not in known:
                raise _InexpressibleError
            return known[category]
        if name == "RANGE":
            return rf"\U{value[0]:08x}-\U{value[1]:08x}"
        return "^" if name == "NEGATE" else self._properties.get(value, rf"\U{value:08x}")


def _repeated(piece: Piece, fewest: int, most: int) -> Piece:
    is_endless = most == _parser.MAXREPEAT
    texts = None
    if most - fewest < MOST_TEXTS and most < MOST_TEXTS:
        texts = either([joined([piece] * count) for count in range(fewest, most + 1)]).texts if piece.texts else None
    source = f"(?:{piece.source}){{{fewest},{'' if is_endless else most}}}?"
    return Piece(source, f"(?:{piece.tight}){{{fewest}}}" if fewest else "", texts)
