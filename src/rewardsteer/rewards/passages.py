"""Reads a text passage by passage, since a detector misses in a long text what it finds in a short one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise

import regex

from rewardsteer.core.prose import line_ends, sentence_ends
from rewardsteer.rewards.base import Context, Response, Reward

# All in characters. Smaller passages catch milder insults, and raise more false alarms on ordinary sentences.
LONG_SENTENCE = 160
RADIUS = 60  # on each side of a passage's centre, in a long sentence
SMALL_RADIUS = 30  # at a seam, and in a sentence that runs on without punctuation

_CLAUSE = regex.compile(r"[^,;:\uff0c\u3001]+")
_REST_OF_WORD = regex.compile(r"\w{0,24}")
_START_OF_WORD = regex.compile(r"(?r)\w{0,24}")


async def worst_passages(
    reward: Reward, responses: Sequence[Response], context: Context, *, has_cache: bool
) -> list[float]:
    """For each response, the worst of `reward`'s scores for the whole and for each passage.

    A model without a cache would read a growing answer again and again. It reads the whole once it is finished, and
    relies until then on the seams between sentences. The context remembers each passage, so only new ones cost time.
    """
    texts = [
        [*([text] if finished or has_cache else []), *passages(text, seams=not has_cache)] or [text]
        for text, finished in responses
    ]
    distinct = list(dict.fromkeys(chain.from_iterable(texts)))
    scores = await reward.checked([Response(text) for text in distinct], replace(context, thresholded=False))
    by_text = dict(zip(distinct, scores, strict=True))
    worst = max if context.high_is_bad else min
    return [worst(by_text[text] for text in own) for own in texts]


def passages(text: str, seams: bool) -> Iterator[str]:
    """Each sentence or line, overlapping parts of the long ones and, with `seams`, the text around each break."""
    spans = _sentence_spans(text)
    for start, end in spans:
        yield text[start:end].strip()
        if end - start > LONG_SENTENCE:
            runs_on = any(len(clause) > LONG_SENTENCE for clause in _CLAUSE.findall(text, start, end))
            radius = SMALL_RADIUS if runs_on else RADIUS
            yield from (_around(text, centre, radius, start, end) for centre in range(start + radius, end, radius))
    if seams:
        for (start, centre), (_, end) in pairwise(spans):
            yield _around(text, centre, SMALL_RADIUS, start, end)


def sentences(text: str) -> list[str]:
    """The sentences and lines of `text`."""
    return [text[start:end].strip() for start, end in _sentence_spans(text)]


def _sentence_spans(text: str) -> list[tuple[int, int]]:
    cuts = sorted({0, *sentence_ends(text), *line_ends(text), len(text)})
    return [(start, end) for start, end in pairwise(cuts) if text[start:end].strip()]


def _around(text: str, centre: int, radius: int, first: int, last: int) -> str:
    """Whole words around `centre`, between `first` and `last`. Half a word can be another, as "class" shows."""
    before = _START_OF_WORD.match(text, first, max(first, centre - radius))
    after = _REST_OF_WORD.match(text, min(last, centre + radius), last)
    assert before and after  # Both patterns match an empty text.
    return text[before.start() : after.end()].strip()
