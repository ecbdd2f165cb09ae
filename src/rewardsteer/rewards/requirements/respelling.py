"""What a reader takes oddly written letters for, and when they only happen to spell a word."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, product

import regex

from rewardsteer.rewards.requirements.english import CACHED_WORDS, FUNCTION_WORDS, is_known
from rewardsteer.rewards.requirements.letters import UNSPACED_LETTER, as_latin, skeleton

LEAST_DISTINCTIVE = 4  # Shorter words are too often found by chance, as "cat" is in "cat5".

_CLAUSE_BREAK = regex.compile(r"[,;:.!?]\S*\s|[\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f]")
_HAS_UNSPACED = regex.compile(UNSPACED_LETTER, regex.V1)
_STAND_INS = [str.maketrans("013457@$!", f"o{one}eastasi") for one in "il"]
_GLUED = ("the", "of", "to", "is", "and", "for", "was", "with", "from", "at")


@lru_cache(CACHED_WORDS)
def readings_of(piece: str, are_letters: bool) -> frozenset[str]:
    """What a run of letters, a run of digits or a symbol may stand for, in lower case."""
    plain = skeleton(piece)
    if plain.startswith("'"):  # an ending such as 's, which also holds an apostrophe
        return frozenset({plain, "'"})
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


def is_one_word(written: str, word: str) -> bool:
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
    return (
        is_the_name or FUNCTION_WORDS.isdisjoint(plain) or any(len(part) > 1 and not is_known(part) for part in plain)
    )


def _means_its_symbols(written: str, word: str) -> bool:
    """Whether digits and marks are themselves, as in "A55", "cat5" and "Tax!", and do not stand for letters."""
    is_numbered = written[-1].isdigit() and len(word) < LEAST_DISTINCTIVE
    return is_numbered or written.endswith("!") or _count_letters(written) <= sum(map(str.isdigit, written))


def _count_letters(text: str) -> int:
    return sum(map(str.isalpha, skeleton(text)))
