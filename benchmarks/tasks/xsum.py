"""XSum as a task for `rewardsteer eval`. The articles are the prompts."""

from rewardsteer.core.prose import plain_words

RUN = 4  # words


def _runs(text):
    words = plain_words(text)
    return [tuple(words[at : at + RUN]) for at in range(len(words) - RUN + 1)]


def copied(prompt, response):
    """The share of the summary's runs of words that are in the article. Copying is the cheap way to be faithful."""
    article = set(_runs(prompt))
    runs = _runs(response)
    return sum(run in article for run in runs) / max(1, len(runs))
