"""Chooses among answers that no reward tells apart."""

import statistics
from dataclasses import replace

from rewardsteer.backends.base import takes_tokens
from rewardsteer.search.draft import Draft
from rewardsteer.search.search import Search

FINALISTS = 8
JUDGED_TOKENS = 96


async def most_fluent(search: Search, answers: list[Draft]) -> Draft:
    """The answer that the policy finds likeliest after the user's own words, where keyword lists are unlikely."""
    finalists = list({answer.text: answer for answer in answers}.values())[:FINALISTS]
    if len(finalists) == 1 or not takes_tokens(search.policy):
        return finalists[0]
    logprobs = await search.logprobs([replace(each, tokens=each.tokens[:-1][:JUDGED_TOKENS]) for each in finalists])
    return max(zip(finalists, logprobs, strict=True), key=lambda each: statistics.fmean(each[1] or [-99]))[0]
