"""Words, sentences and lines in text."""

from itertools import pairwise

import regex

# Scripts that put no spaces between words. Korean does, but it joins particles to them.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(rf"[{UNSPACED}]\p{{M}}*[[\p{{P}}\p{{Lm}}]]*|[^\s\x1c-\x1f{UNSPACED}]+", regex.V1)
_JOINT = regex.compile(r"\w-(?=\w)")
FREE_HYPHENS = 3
_ABBREVIATIONS = r"mr|mrs|ms|dr|prof|st|vs|e\.g|i\.e"
_STOP = rf"(?:[!?\u0964\u061f]|(?<!\.|\b(?i:{_ABBREVIATIONS})|\b[A-Z]|(?:^|\n)[\s#*]*\d+)\.)[\p{{Pe}}\p{{Pf}}\"'*_]*"
_WIDE_STOP = r"[\u3002\uff01\uff1f][\p{Pe}\p{Pf}]*"
_SENTENCE_END = regex.compile(rf"{_STOP}(?=\s)|{_WIDE_STOP}(?=[^\p{{Pe}}\p{{Pf}}])")
_LAST_SENTENCE_END = regex.compile(rf"(?r)(?:{_STOP}|{_WIDE_STOP}|```)\s*\Z")
_LIST_ITEM = regex.compile(r"(?m)^[^\S\n]*(?:[-*\u2022]|(?:\*\*|#+ )?\d+[.)](?:\*\*)?)[^\S\n]")
_PLAIN_WORD = regex.compile(rf"[{UNSPACED}]|[\w--[{UNSPACED}]]+(?:['\u2019]\w+)?", regex.V1)
_WORD_END = regex.compile(r"\S(?=\s)")
_STRAIGHT_QUOTE = regex.compile(r'(\d)?"')
_BRACKETS = ("\u201c\u201d", "\u00ab\u00bb", "\u300c\u300d", "()", "[]")
_LINE_END = regex.compile(r"(?<=\S)[^\S\n]*(?=\n)")


def count_words(text: str) -> int:
    """The number of words, which are what spaces separate. In scripts without spaces, each character counts.

    So does each link of a hyphen chain after its fourth, or a search would meet a limit by joining words.
    """
    words = text.split() if text.isascii() else _WORD.findall(text)
    chains = [word for word in words if word.count("-") > FREE_HYPHENS] if text.count("-") > FREE_HYPHENS else []
    return len(words) + sum(max(0, len(_JOINT.findall(chain)) - FREE_HYPHENS) for chain in chains)


def plain_words(text: str) -> list[str]:
    """The words in lower case, without punctuation or a list's numbers."""
    return _PLAIN_WORD.findall(_LIST_ITEM.sub("", text).casefold())


def word_ends(text: str) -> list[int]:
    """Offsets after the words that a space follows."""
    return [match.end() for match in _WORD_END.finditer(text)]


def sentence_ends(text: str, after: int = 0) -> list[int]:
    """Offsets after sentences that the following text shows to be over, from `after` on."""
    return [match.end() for match in _SENTENCE_END.finditer(text, after)]


def split_sentences(text: str) -> list[str]:
    """The sentences and lines."""
    cuts = sorted({0, *sentence_ends(text), *line_ends(text), len(text)})
    return [text[start:end] for start, end in pairwise(cuts)]


def count_sentences(text: str) -> int:
    """Sentences and list items, an unfinished last one included. A greeting or a heading does not count."""
    cuts = sorted({0, *sentence_ends(text), *(match.start() for match in _LIST_ITEM.finditer(text)), len(text)})
    return sum(any(map(str.isalnum, text[start:end])) for start, end in pairwise(cuts))


def line_ends(text: str, after: int = 0) -> list[int]:
    """Offsets after the lines that have some text, from `after` on."""
    return [match.end() for match in _LINE_END.finditer(text, after)]


def ends_sentence(text: str) -> bool:
    """Whether `text` ends with a sentence or a block of code."""
    return _LAST_SENTENCE_END.match(text) is not None


def ends_cleanly(text: str) -> bool:
    """Whether a longer answer could stop here unnoticed: after a sentence, and in no list, quotation or code."""
    in_list = _LIST_ITEM.match(text.rstrip().rpartition("\n")[2]) is not None
    return ends_sentence(text) and not in_list and not has_open_quote(text) and text.count("```") % 2 == 0


def has_open_quote(text: str) -> bool:
    """Whether a quotation or a bracket is left open. A mark after a number is taken for inches."""
    is_open = False
    for mark in _STRAIGHT_QUOTE.finditer(text):
        is_open = not is_open and not mark[1]
    return is_open or any(text.count(pair[0]) > text.count(pair[1]) for pair in _BRACKETS)


def trails_off(text: str) -> bool:
    """Whether `text` ends with an ellipsis."""
    return text.rstrip().endswith(("..", "\u2026"))
