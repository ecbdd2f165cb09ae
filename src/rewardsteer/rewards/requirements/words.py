"""Words, phrases and sentences in text."""

import unicodedata
from functools import cached_property, lru_cache

import regex

# Scripts that put no spaces between words. Korean does, but it joins particles to them.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}\p{{Hangul}}]]"
_IS_LETTER = regex.compile(_LETTER, regex.V1)
_LETTERS = regex.compile(f"{_LETTER}+", regex.V1)
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*[[\p{{P}}\p{{Lm}}]]*|[^\s\x1c-\x1f{_UNSPACED}]+", regex.V1)
_JOINT, FREE_HYPHENS = regex.compile(r"\w-(?=\w)"), 3
_INVISIBLE = regex.compile(r"\p{Cf}")
_ABBREVIATIONS = r"mr|mrs|ms|dr|prof|st|vs|e\.g|i\.e"
_STOP = rf"(?:[!?\u0964\u061f]|(?<!\.|\b(?i:{_ABBREVIATIONS})|\b[A-Z]|(?:^|\n)[\s#*]*\d+)\.)[\p{{Pe}}\p{{Pf}}\"'*_]*"
_WIDE_STOP = r"[\u3002\uff01\uff1f][\p{Pe}\p{Pf}]*"
_SENTENCE_END = regex.compile(rf"{_STOP}(?=\s)|{_WIDE_STOP}(?=[^\p{{Pe}}\p{{Pf}}])")
_LAST_SENTENCE_END = regex.compile(rf"(?r)(?:{_STOP}|{_WIDE_STOP}|```)\s*\Z")
_LINE_END = regex.compile(r"(?<=\S)[^\S\n]*(?=\n)")


def fold(text: str) -> str:
    """One form for all that a reader takes for the same text: any case, width or apostrophe, no invisible marks."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold().replace("\u2019", "'")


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


def line_ends(text: str) -> list[int]:
    return [match.end() for match in _LINE_END.finditer(text)]


def ends_sentence(text: str) -> bool:
    return _LAST_SENTENCE_END.match(text) is not None


def trails_off(text: str) -> bool:
    return text.rstrip().endswith(("..", "\u2026"))


class Phrase:
    """Whole words in any case. Each English word may be inflected."""

    def __init__(self, text: str, inflect: bool) -> None:
        self.text, self._written = text.strip(), text.split()
        self.words = [_inflections(word) if inflect else (word,) for word in fold(text).split()]
        self.spaced = bool(_IS_LETTER.match(self.text[0]))

    @cached_property
    def pattern(self) -> regex.Pattern[str]:
        """Matches folded text."""
        body = r"\s+".join(f"(?:{'|'.join(map(regex.escape, forms))})" for forms in self.words)
        before = f"(?<!{_LETTER})" if self.spaced else ""
        after = f"(?!{_LETTER})" if _IS_LETTER.match(self.text[-1]) else ""
        return regex.compile(before + body + after, regex.V1)

    def spellings(self) -> list[str]:
        """Ways to write it: as given, and with one word inflected."""
        found = [self.text]
        for index, (written, forms) in enumerate(zip(self._written, self.words, strict=False)):
            cased = [form.capitalize() if written.istitle() else form for form in forms[1:]]
            found += [" ".join([*self._written[:index], form, *self._written[index + 1 :]]) for form in cased]
        return found


class PhraseIndex:
    """Finds which of thousands of phrases a text could hold, from its words and characters."""

    def __init__(self, phrases: list[Phrase]) -> None:
        self._by_start: dict[str, set[Phrase]] = {}
        for phrase in phrases:
            for form in phrase.words[0]:
                start = _LETTERS.match(form) if phrase.spaced else None
                self._by_start.setdefault(start[0] if start and start[0] == form else form[0], set()).add(phrase)

    def candidates(self, folded: str) -> set[Phrase]:
        starts = {*folded, *_LETTERS.findall(folded)} & self._by_start.keys()
        return {phrase for start in starts for phrase in self._by_start[start]}


@lru_cache(4096)
def _inflections(word: str) -> tuple[str, ...]:
    """The word first. One that has its own dictionary entry keeps to it, so that "left" does not bring "leave"."""
    if not (word.isascii() and word.isalpha()):
        return (word,)
    import lemminflect

    lemmas = {lemma for found in lemminflect.getAllLemmas(word).values() for lemma in found}
    tables = [lemminflect.getAllInflections(lemma) for lemma in ([word] if word in lemmas else lemmas)]
    if not lemmas and len(word) > 2:
        tables = [lemminflect.getAllInflectionsOOV(word, "NOUN")]
    return (word, *sorted({form.lower() for table in tables for forms in table.values() for form in forms} - {word}))
