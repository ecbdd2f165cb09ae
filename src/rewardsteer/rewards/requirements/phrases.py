"""Words and phrases, and finding them where they are written out properly."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import regex

from rewardsteer.core.conversation import check_text
from rewardsteer.errors import InputError
from rewardsteer.rewards.requirements.english import inflections
from rewardsteer.rewards.requirements.letters import (
    LETTER,
    LONGEST_CACHED,
    MARK,
    WORD_CHARACTER,
    blocks,
    ends_in_word,
    fold,
    starts_with_word,
    unaccented,
)

MAX_PHRASE = 200
CACHED_BLOCKS = 4096
# The versions of a text with which phrases are compared.
WRITTEN, FOLDED, UNACCENTED = range(3)

_LETTERS = regex.compile(rf"(?:{LETTER}{MARK}*)+", regex.V1)
_GAP = r"[*_`~]*(?:\s+|-)[*_`~]*"  # a space or a hyphen, and Markdown around it
_NO_WORD_BEFORE = rf"(?<!{WORD_CHARACTER}{MARK}*)(?!(?<=\d[.,])\d)"
_NO_WORD_AFTER = rf"(?!{WORD_CHARACTER}|{MARK}|(?<=\d)[.,]\d|(?<=n)'t\b|\+\+|#)"


class Phrase:
    """A word or several. It matches in any case and inflection, unless it is `exact`."""

    def __init__(self, text: str, inflect: bool = True, exact: bool = False) -> None:
        self.text = text.strip()
        self.exact = exact
        self.inflect = inflect and not exact
        self.spaced = starts_with_word(self.text)  # whether it must be set apart from a word before it

    @cached_property
    def words(self) -> list[list[str]]:
        """The forms of each word, as it is written first."""
        return [[word, *self._inflected(word, unsure=True)] for word in self.text.split()]

    def spellings(self) -> list[str]:
        """Ways to write it: as given, and with one word inflected."""
        words = self.text.split()
        return [self.text] + [
            " ".join([*words[:index], form, *words[index + 1 :]])
            for index, word in enumerate(words)
            for form in self._inflected(word, unsure=False)
        ]

    def _inflected(self, word: str, unsure: bool) -> Iterator[str]:
        """One part at a time, for "e-mails" and "passers-by"."""
        for part in _LETTERS.finditer(word) if self.inflect else ():
            if can_inflect(word, part):
                for form in inflections(part[0], unsure):
                    written = form if part[0].islower() else part[0] + form[-1]
                    yield word[: part.start()] + written + word[part.end() :]


def can_inflect(word: str, part: regex.Match[str]) -> bool:
    """Whether a run of letters in `word` is a word itself, unlike the "e" of "e-mail" or the "don" of "don't"."""
    return part[0] == word or (len(part[0]) > 2 and not word.startswith(("'", "\u2019"), part.end()))


def read_phrases(owner: str, given: Iterable[str], inflect: bool, exact: bool, most: int) -> list[Phrase]:
    """The checked phrases of a user's list, each once."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f'{owner} takes a list, as in {owner}(["one", "two words"]).')
    if not (isinstance(inflect, bool) and isinstance(exact, bool)):
        raise InputError(f"{owner} takes True or False for inflections and for exact.")
    texts = dict.fromkeys(check_text(f"Each of {owner}", text).strip() for text in given)
    if len(texts) > most or any(len(text) > MAX_PHRASE for text in texts):
        raise InputError(f"{owner} takes at most {most:,} phrases of at most {MAX_PHRASE} characters.")
    if not texts or not all(unaccented(text).strip() for text in texts):
        raise InputError(f"{owner} needs at least one word, and none may be empty.")
    return [Phrase(text, inflect, exact) for text in texts]


class Span(NamedTuple):
    """Where a phrase stands in a text."""

    start: int
    end: int


class _Target:
    """One phrase's pattern, the version of a text that it searches, and clues of which a match holds at least one."""

    def __init__(self, phrase: Phrase, finds_glued: bool) -> None:
        self.phrase = phrase
        self._finds_glued = finds_glued
        # Accents that a phrase has must be there. Those that it lacks may be.
        self.version = WRITTEN if phrase.exact else UNACCENTED if fold(phrase.text).isascii() else FOLDED
        self._words = [forms if phrase.exact else [fold(form).strip() for form in forms] for forms in phrase.words]
        longest = max(self._words, key=lambda forms: len(forms[0]))
        self.clues = {max(form.replace("-", " ").split() or [form], key=len) for form in longest}

    @cached_property
    def pattern(self) -> regex.Pattern[str]:
        text = self.phrase.text if self.phrase.exact else fold(self.phrase.text).strip()
        before = _NO_WORD_BEFORE if starts_with_word(text) else ""
        after = _NO_WORD_AFTER if ends_in_word(text) else ""
        if self._finds_glued:  # as in "ofParis"
            before = before and rf"(?:(?<!{WORD_CHARACTER}{MARK}*)|(?<=\p{{Ll}})(?=\p{{Lu}}))"
            after = after and rf"(?:(?!{WORD_CHARACTER}|{MARK})|(?<=\p{{Ll}})(?=\p{{Lu}}))"
        words = (f"(?:{'|'.join(map(_any_joints, forms))})" for forms in self._words)
        return regex.compile(before + (regex.escape(text) if self.phrase.exact else _GAP.join(words)) + after, regex.V1)


def _any_joints(word: str) -> str:
    """A hyphen inside a word may be a space or, unless it parts two numbers, be left out."""
    joined = regex.sub(r"(?<=\d)\\-(?=\d)", lambda _: _GAP, regex.escape(word))
    return regex.sub(r"(?<=\w)\\-(?=\w)", lambda _: f"(?:{_GAP})?", joined)


class PhraseFinder:
    """Finds phrases as whole words. What it learns of a text's blocks is cached, so a growing text costs little."""

    def __init__(self, phrases: Iterable[Phrase], finds_glued: bool = False) -> None:
        self._targets = [_Target(phrase, finds_glued) for phrase in phrases]
        self._cached_survey = lru_cache(CACHED_BLOCKS)(self._survey)

    def present(self, text: str) -> set[Phrase]:
        """The phrases that `text` has."""
        return {target.phrase for target, own, start in self._candidates(text) if target.pattern.search(own, start)}

    def find(self, text: str) -> list[Span]:
        """Every use of the phrases, which must be exact ones, since folding moves offsets."""
        return [
            Span(*match.span())
            for target, own, start in self._candidates(text)
            for match in target.pattern.finditer(own, start)
        ]

    def _candidates(self, text: str) -> Iterator[tuple[_Target, str, int]]:
        """Each phrase that `text` has a clue of, with its version of the text and where in that to begin."""
        surveys = [
            (self._cached_survey if len(each) <= LONGEST_CACHED else self._survey)(each) for each in blocks(text)
        ]
        first_blocks: dict[_Target, int] = {}
        for index, (_, targets) in enumerate(surveys):
            for target in targets:
                first_blocks.setdefault(target, index)
        versions = list(zip(*(each for each, _ in surveys), strict=True))
        wholes = ["".join(version) for version in versions]
        for target, index in first_blocks.items():
            offset = sum(map(len, versions[target.version][:index]))
            reach = 8 * len(target.phrase.text)  # The clue may be the last word, after wide gaps.
            yield target, wholes[target.version], max(0, offset - reach)

    def _survey(self, block: str) -> tuple[tuple[str, str, str], list[_Target]]:
        versions = (block, fold(block), unaccented(fold(block)))
        found = [each for each in self._targets for clue in each.clues if clue in versions[each.version]]
        return versions, found
