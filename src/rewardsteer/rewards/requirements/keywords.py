"""Words that an answer must have."""

from collections.abc import Iterable

from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.base import Constraint
from rewardsteer.rewards.requirements.phrases import Phrase, fold, read_phrases

MAX_KEYWORDS = 100


class Keywords(Constraint):
    """The share of these words or phrases that the answer has."""

    name = "keywords"
    needs_ending = True

    def __init__(self, keywords: Iterable[str], *, inflections: bool = True) -> None:
        self.phrases = read_phrases("Keywords", keywords, inflections, MAX_KEYWORDS)

    def missing(self, text: str) -> list[Phrase]:
        folded = fold(text)
        return [phrase for phrase in self.phrases if not phrase.pattern.search(folded)]

    def measure(self, response: Response) -> float:
        return 1 - len(self.missing(response.text)) / len(self.phrases)

    def failure(self, text: str) -> str:
        return f"keywords: {', '.join(phrase.text for phrase in self.missing(text))}"
