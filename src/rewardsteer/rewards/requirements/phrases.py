"""Finds words and phrases in text."""

import unicodedata
from collections.abc import Iterable
from functools import cached_property, lru_cache

import regex

from rewardsteer.core.conversation import check_text
from rewardsteer.core.prose import UNSPACED
from rewardsteer.errors import InputError

MAX_PHRASE = 200
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}\p{{Hangul}}]]"
_IS_LETTER = regex.compile(_LETTER, regex.V1)
_LETTERS = regex.compile(f"{_LETTER}+", regex.V1)
_INVISIBLE = regex.compile(r"\p{Cf}")


def fold(text: str) -> str:
    """One form for all that a reader takes for the same text: any case, width or apostrophe, no invisible marks."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold().replace("\u2019", "'")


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


def read_phrases(owner: str, given: Iterable[str], inflect: bool, most: int) -> list[Phrase]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f'{owner} takes a list, as in {owner}(["one", "two words"]).')
    texts = {" ".join(fold(check_text(f"Each of {owner}", text)).split()): text for text in given}
    if not texts or "" in texts:
        raise InputError(f"{owner} needs at least one word, and none may be empty.")
    if len(texts) > most or max(map(len, texts)) > MAX_PHRASE:
        raise InputError(f"{owner} takes at most {most:,} phrases of at most {MAX_PHRASE} characters.")
    return [Phrase(text, inflect) for text in texts.values()]
