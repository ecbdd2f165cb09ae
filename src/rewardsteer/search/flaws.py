"""Finds what makes an answer junk although it meets its requirements. No check here depends on the language."""

from collections import Counter
from collections.abc import Sequence

import regex

from rewardsteer.core.prose import has_open_quote, plain_words, split_sentences

LOOP_WINDOW = 1200  # characters
LONG_PASSAGE = 10  # words; a passage this long is a loop at its second time in a row, and a shorter one at its third
LEAST_LOOP = 6  # words
MAX_ECHOED = 30  # words; an answer to a longer request may fairly start as its material does
LEAST_ECHO = 3  # words

_BLANK = regex.compile(r"|\u2026|[\s.\u2026*_\"-]{2,}")  # One mark alone may be the answer to a question.
_CODE = regex.compile(r"```.*?(?:```|\Z)", regex.DOTALL)


def flaw_of(text: str, request: str, hint: str, keywords: Sequence[str], has_ended: bool) -> str | None:
    """Why nobody would send this finished answer to `request`, where the policy was also given `hint`."""
    prose = _CODE.sub(" code ", text)
    words = plain_words(prose)
    if _BLANK.fullmatch(text.strip()):
        return "it is empty"
    if repeats_itself(prose, request):
        return "it repeats itself"
    if _echoes_request(words, plain_words(request)):
        return "it echoes the request"
    if _echoes_hint(words, request, hint, keywords):
        return "it echoes the hint"
    if _lists_keywords(prose, keywords):
        return "it lists its keywords"
    if has_ended and (has_open_quote(prose) or text.rstrip().endswith((":", ","))):
        return "it breaks off"
    return None


def ends_in_loop(text: str, request: str) -> bool:
    """Whether `text` ends with one passage several times in a row, which `request` did not quote."""
    words = plain_words(text[-LOOP_WINDOW:])
    for size in range(1, len(words) // 2 + 1):
        if words[-1] != words[-1 - size]:
            continue
        times = 2 if size >= LONG_PASSAGE else max(3, LEAST_LOOP // size)
        passage = words[-size:]
        if words[-times * size :] == passage * times and any(map(str.isalpha, passage)):
            return text.count("```") % 2 == 0 and not _is_quoted_in(request, passage)
    return False


def repeats_itself(text: str, request: str) -> bool:
    """Whether `text` has a loop, or says one sentence again in much of its length."""
    sentences = [tuple(plain_words(sentence)) for sentence in split_sentences(text)]
    again = sum(
        (times - 1) * len(words)
        for words, times in Counter(sentences).items()
        if times > 1 and not _is_quoted_in(request, words)
    )
    return 4 * again > sum(map(len, sentences)) or ends_in_loop(text, request)


def _is_quoted_in(request: str, passage: Sequence[str]) -> bool:
    """A loop can be cut anywhere, so any rotation of it counts."""
    quoted = f" {' '.join(plain_words(request))} "
    return any(f" {' '.join([*passage[at:], *passage[:at]])} " in quoted for at in range(len(passage)))


def _echoes_request(words: list[str], request: list[str]) -> bool:
    """It opens as the request does, or has nearly all of it and a preface. Answering a question reuses fewer words."""
    if len(request) < LEAST_ECHO:
        return False
    if len(request) <= MAX_ECHOED and words[:2] == request[:2]:
        return True
    return len(words) < 2 * len(request) and f" {' '.join(request)} " in f" {' '.join(words)} "


def _echoes_hint(words: list[str], request: str, hint: str, keywords: Sequence[str]) -> bool:
    """It has a run of the hint's words, or opens with two, that neither the request nor the keywords account for."""
    own = {*plain_words(request), *(word for keyword in keywords for word in plain_words(keyword))}
    said = plain_words(hint)
    shared = _runs(said, LEAST_ECHO) & _runs(words, LEAST_ECHO) | _runs(said, 2) & _runs(words[:2], 2)
    return any(len(word) > 3 and word not in own for run in shared for word in run)


def _runs(words: list[str], size: int) -> set[tuple[str, ...]]:
    return {tuple(words[at : at + size]) for at in range(len(words) - size + 1)}


def _lists_keywords(text: str, keywords: Sequence[str]) -> bool:
    """A keyword is quoted as a word, or a sentence has several of them and next to nothing else."""
    wanted = {word for keyword in keywords for word in plain_words(keyword)}
    if any(f'"{keyword.casefold()}"' in text.casefold() for keyword in keywords if keyword.islower()):
        return True
    sentences = [plain_words(sentence) for sentence in split_sentences(text)]
    bare = [words for words in sentences if wanted & set(words) and sum(word not in wanted for word in words) <= 1]
    return len(keywords) > 1 and len(wanted & {word for words in bare for word in words}) == len(wanted)
