"""Words that an answer must have."""

from collections.abc import Iterable
from functools import cached_property

from rewardsteer.core.conversation import Conversation
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.base import Constraint
from rewardsteer.rewards.requirements.letters import fold
from rewardsteer.rewards.requirements.phrases import Phrase, PhraseFinder, read_phrases

MAX_KEYWORDS = 500


class Keywords(Constraint):
    """The share of these words or phrases that the answer has, as whole words in any case.

    English inflections count unless `inflections` is off. With `exact`, only the very characters given do.
    """

    name = "keywords"
    needs_ending = True

    def __init__(self, keywords: Iterable[str], *, inflections: bool = True, exact: bool = False) -> None:
        distinct: dict[str, Phrase] = {}
        for phrase in read_phrases("Keywords", keywords, inflections, exact, MAX_KEYWORDS):
            distinct.setdefault(phrase.text if exact else " ".join(fold(phrase.text).split()), phrase)
        self.phrases = list(distinct.values())
        self.inflections = inflections
        self.exact = exact

    def missing(self, text: str) -> list[Phrase]:
        """The keywords that `text` lacks."""
        present = self._finder.present(text)
        return [phrase for phrase in self.phrases if phrase not in present]

    def measure(self, response: Response) -> float:
        """The share of the keywords that are present."""
        return 1 - len(self.missing(response.text)) / len(self.phrases)

    def instruction(self, conversation: Conversation) -> str | None:
        """A request for the keywords that the given start of the answer lacks."""
        quoted = [f'"{phrase.text}"' for phrase in self.missing(conversation.prefill)]
        if len(quoted) > 1:
            return f"Use the words {', '.join(quoted[:-1])} and {quoted[-1]} naturally."
        return f"Use the word {quoted[0]} naturally." if quoted else None

    def rephrased_instruction(self, conversation: Conversation) -> str | None:
        """The same request, as one for content."""
        details = "; ".join(phrase.text for phrase in self.missing(conversation.prefill))
        return f"Include these details: {details}." if details else None

    def failure(self, text: str) -> str:
        """Its name, and the keywords that `text` lacks."""
        return f"keywords: {', '.join(phrase.text for phrase in self.missing(text))}"

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_finder"}

    @cached_property
    def _finder(self) -> PhraseFinder:
        return PhraseFinder(self.phrases)
