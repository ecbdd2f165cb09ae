"""Characters as a reader sees them: what is a letter, and which characters pass for the same."""

import re
import unicodedata
from functools import lru_cache

import regex

from rewardsteer.core.prose import UNSPACED

# These are for patterns with the flag `regex.V1`. Korean has spaces, but it joins particles to its words.
UNSPACED_LETTER = rf"[[{UNSPACED}\p{{Hangul}}\u30fc\uff70]--\p{{DI}}]"
LETTER = rf"[\p{{Alphabetic}}--{UNSPACED_LETTER}--\p{{M}}--\p{{DI}}--\p{{Extended_Pictographic}}]"
MARK = r"[\p{M}--\p{DI}--\p{Me}]"
WORD_CHARACTER = rf"[{LETTER}\d]"

_WORD_START = regex.compile(WORD_CHARACTER, regex.V1)
_WORD_END = regex.compile(rf"(?r){WORD_CHARACTER}{MARK}*", regex.V1)
_UNSEEN = regex.compile(r"[\p{DI}\p{Cf}]")
_TRADEMARKS = regex.compile("[\u2122\u2120\u00ae\u00a9]")
_PUNCTUATION = str.maketrans("\u2010\u2011\u2012\u2013\u2212\u2018\u2019\u02bc\u201c\u201d", "-----'''\"\"")
# In Indic and East Asian scripts, marks are vowels or change the consonant, so they stay.
_ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}\d])\p{M}+|\u0640")
_LATIN_NAME = re.compile(r".*(?:LATIN|REGIONAL INDICATOR).* (?:LETTER|LIGATURE|CAPITAL|DOTLESS|SCRIPT) (AE|OE|[A-Z])\b")
# Cyrillic and Greek letters, by the Latin ones that they look like.
_LOOK_ALIKES = str.maketrans(
    "АВЕКМНОРСТУХЅІЈԚԜавекмнорстухѕіјԁһԛԝӏΑΒΕΖΗΙΚΜΝΟΡΤΥΧαβεηικνορτυχω",
    "ABEKMHOPCTYXSIJQWabekmhopctyxsijdhqwlABEZHIKMNOPTYXabenikvoptuxw",
)
# A block ends between words, so that all but the last block of a growing text stay as they are.
_BLOCK = re.compile(r".{1,96}[^\s\u3002]*\s*", re.DOTALL)
LONGEST_CACHED = 2000


def fold(text: str) -> str:
    """One form for text in any case or width, with any hyphen or quote, and without invisible marks."""
    if text.isascii():
        return text.lower()
    visible = _UNSEEN.sub("", _TRADEMARKS.sub(" ", text))
    return unicodedata.normalize("NFKC", visible).casefold().translate(_PUNCTUATION)


def unaccented(text: str) -> str:
    """`text` without its accents and invisible marks."""
    return text if text.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", _UNSEEN.sub("", text)))


def skeleton(text: str) -> str:
    """`text` in lower case, with plain letters for accented, crossed, joined and decorated ones."""
    if text.isascii():
        return text.lower()
    return "".join(map(_plain_letter, unaccented(text))).casefold().replace("\u2019", "'").replace("\u02bc", "'")


def as_latin(text: str) -> str:
    """`skeleton`, with the Latin letters that Cyrillic and Greek ones look like."""
    return skeleton(unaccented(text).translate(_LOOK_ALIKES))


def starts_with_word(text: str) -> bool:
    """Whether `text` begins with a letter or digit that would join a word before it."""
    return _WORD_START.match(text) is not None


def ends_in_word(text: str) -> bool:
    """Whether `text` ends with a letter or digit that more letters would join."""
    return _WORD_END.match(text) is not None


def blocks(text: str) -> list[str]:
    """`text` in short parts, whose findings can be cached as it grows."""
    return _BLOCK.findall(text)


@lru_cache(4096)
def _plain_letter(character: str) -> str:
    """Unicode does not decompose such letters as ø and ᴀ, but their names tell what they are."""
    named = _LATIN_NAME.match(unicodedata.name(character, "").partition(" WITH ")[0])
    return named[1] if named else character
