"""Words, sentences and lines in text."""

from itertools import pairwise

import regex

# Scripts that put no spaces between words. Korean does, but it joins particles to them.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(rf"[{UNSPACED}]\p{{M}}*[[\p{{P}}\p{{Lm}}]]*|[^\s\x1c-\x1f{UNSPACED}]+", regex.V1)
_JOINT, FREE_HYPHENS = regex.compile(r"\w-(?=\w)"), 3
_ABBREVIATIONS = r"mr|mrs|ms|dr|prof|st|vs|e\.g|i\.e"
_STOP = rf"(?:[!?\u0964\u061f]|(?<!\.|\b(?i:{_ABBREVIATIONS})|\b[A-Z]|(?:^|\n)[\s#*]*\d+)\.)[\p{{Pe}}\p{{Pf}}\"'*_]*"
_WIDE_STOP = r"[\u3002\uff01\uff1f][\p{Pe}\p{Pf}]*"
_SENTENCE_END = regex.compile(rf"{_STOP}(?=\s)|{_WIDE_STOP}(?=[^\p{{Pe}}\p{{Pf}}])")
_LAST_SENTENCE_END = regex.compile(rf"(?r)(?:{_STOP}|{_WIDE_STOP}|```)\s*\Z")
_LIST_ITEM = regex.compile(r"(?m)^[^\S\n]*(?:[-*\u2022]|\d+[.)])[^\S\n]")
_LINE_END = regex.compile(r"(?<=\S)[^\S\n]*(?=\n)")


def count_words(text: str) -> int:
    """What spaces separate. In scripts without spaces, each character counts.

    So does each link of a hyphen chain after its fourth, or a search would meet a limit by joining words.
    """
    words = text.split() if text.isascii() else _WORD.findall(text)
    chains = [word for word in words if word.count("-") > FREE_HYPHENS] if text.count("-") > FREE_HYPHENS else []
    return len(words) + sum(max(0, len(_JOINT.findall(chain)) - FREE_HYPHENS) for chain in chains)


def sentence_ends(text: str) -> list[int]:
    """Offsets after sentences that the following text shows to be over."""
    return [match.end() for match in _SENTENCE_END.finditer(text)]


def count_sentences(text: str) -> int:
    """Sentences and list items, an unfinished last one included. A greeting or a heading does not count."""
    cuts = sorted({0, *sentence_ends(text), *(match.start() for match in _LIST_ITEM.finditer(text)), len(text)})
    return sum(any(map(str.isalnum, text[start:end])) for start, end in pairwise(cuts))


def line_ends(text: str) -> list[int]:
    return [match.end() for match in _LINE_END.finditer(text)]


def ends_sentence(text: str) -> bool:
    return _LAST_SENTENCE_END.match(text) is not None


def trails_off(text: str) -> bool:
    return text.rstrip().endswith(("..", "\u2026"))
