"""Chooses among good answers that no reward tells apart."""

import re
import statistics
from dataclasses import replace

from rewardsteer.backends.base import takes_tokens
from rewardsteer.core.prose import plain_words
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

FINALISTS = 8
JUDGED_TOKENS = 64
# Both in the units of a mean log-probability.
REPETITION_COST = 2.0
FILLER_COST = 1.0
# A blank to fill in, a chat transcript, or an excuse for being a program. Refusing on principle is none of these.
_FILLER = re.compile(
    r"\[[A-Za-z][\w' ]*\](?!\()"
    r"|^(?:AI|Assistant):"
    r"|(?:n't|not) have (?:the ability|the capability|access) to\b"
    r"|sorry for (?:the|any) (?:confusion|misunderstanding)",
    re.MULTILINE,
)


async def most_fluent(search: Search, answers: list[Draft]) -> Draft:
    """The answer that is likeliest after the user's own words, most like the others and least repetitive.

    Without the hint, a forced keyword is unlikely. But likelihood is also fond of repeats and stock phrases.
    """
    finalists = list({answer.text: answer for answer in answers}.values())[:FINALISTS]
    if len(finalists) == 1:
        return finalists[0]
    vocabularies = [set(plain_words(answer.text)) for answer in answers]
    merits = [
        likelihood
        + _agreement(set(plain_words(answer.text)), vocabularies)
        - REPETITION_COST * _repetition(answer.text)
        - FILLER_COST * bool(_FILLER.search(answer.text))
        for answer, likelihood in zip(finalists, await _likelihoods(search, finalists), strict=True)
    ]
    return finalists[merits.index(max(merits))]


async def _likelihoods(search: Search, answers: list[Draft]) -> list[float]:
    """The mean log-probability of each answer's opening, where that is cheap: a thought would have to be read first."""
    is_cheap = takes_tokens(search.policy) and search.policy.reads_in_one_pass
    if not is_cheap or any(answer.thoughts for answer in answers):
        return [0.0] * len(answers)
    # The end token is left out, since only the hint made so short an answer likely.
    openings = [
        replace(answer, tokens=answer.tokens[: min(JUDGED_TOKENS, len(answer.tokens) - 1)]) for answer in answers
    ]
    return [statistics.fmean(logprobs or [0]) for logprobs in await search.logprobs(openings)]


def _agreement(words: set[str], vocabularies: list[set[str]]) -> float:
    """The mean overlap of `words` with each answer's, from 0 to 1."""
    return statistics.fmean(len(words & other) / max(1, len(words | other)) for other in vocabularies)


def _repetition(text: str) -> float:
    """The share of the longer words that have come before."""
    words = [word for word in plain_words(text) if len(word) > 3]
    return 1 - len(set(words)) / len(words) if words else 0.0
