"""Words that an answer must not have."""

from collections.abc import Iterable
from functools import cached_property
from weakref import WeakKeyDictionary

from rewardsteer.core.escapes import spellings
from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.base import Constraint, Requirement
from rewardsteer.rewards.requirements.disguises import DisguiseFinder
from rewardsteer.rewards.requirements.english import is_known
from rewardsteer.rewards.requirements.keywords import Keywords
from rewardsteer.rewards.requirements.letters import ends_in_word, skeleton
from rewardsteer.rewards.requirements.phrases import PhraseFinder, Span, read_phrases
from rewardsteer.tokenization.tokenizer import Tokenizer

MAX_BANS = 5000
SHORTEST_MISSPELT = 5  # One letter from a shorter word is too many other words.


class BannedWords(Constraint):
    """1 without these words or phrases, and less with each use. It errs toward catching a disguised one.

    English inflections count unless `inflections` is off. With `exact`, only the very characters given do.
    """

    name = "banned_words"
    forbids = True

    def __init__(self, words: Iterable[str], *, inflections: bool = True, exact: bool = False) -> None:
        self.phrases = read_phrases("BannedWords", words, inflections, exact, MAX_BANS)
        self.inflections = inflections
        self.exact = exact

    def uses(self, response: Response) -> float:
        """How often the response breaks the ban. A word that may be the start of another counts half."""
        certain, possible = self._breaches(response)
        return len({span.end for span in certain}) + bool(possible) / 2

    def measure(self, response: Response) -> float:
        """1 with no use, a third with one, and less with more."""
        return 1 / (1 + 2 * self.uses(response))

    def rules_out(self, text: str) -> bool:
        """Whether `text` has a use that no more text can undo."""
        return self.first_breach(Response(text, finished=False)) is not None

    def first_breach(self, response: Response) -> int | None:
        """The offset of the first use. The last word of unfinished text is none yet, since it may grow."""
        return min((span.start for span in self._breaches(response)[0]), default=None)

    def is_misspelling(self, word: str) -> bool:
        """Whether `word` is no English word, but a letter away from a banned one, as "Pariz" and "P*ris" are.

        Such a word meets the ban, but a model that was kept from the real one should not get away with it.
        """
        plain = "".join(filter(str.isalpha, skeleton(word)))
        return not self._near_words.isdisjoint(_shortened(plain)) and not is_known(plain)

    def forbidden_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Those that are a whole banned word by themselves."""
        if tokenizer not in self._tokens:
            words = {text for phrase in self.phrases if phrase.spaced for text in phrase.spellings()}
            if not self.exact:
                words.update(*({word.lower(), word.capitalize(), word.upper()} for word in list(words)))
            self._tokens[tokenizer] = tokenizer.single_tokens([f" {word}" for word in words if " " not in word])
        return self._tokens[tokenizer]

    def contradicts(self, other: Requirement) -> str | None:
        """A keyword of which every spelling is banned."""
        for phrase in other.phrases if isinstance(other, Keywords) else ():
            if all(self.uses(Response(text)) for text in phrase.spellings()):
                return f"{phrase.text!r} is both required and banned: remove it from one list."
        return None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_finder", "_near_words", "_tokens")}

    def _breaches(self, response: Response) -> tuple[list[Span], list[Span]]:
        """The uses that are certain, and those that more text could still turn into other words."""
        text = response.text
        ways = spellings(text)
        spans = [Span(*map(way.origin, span)) for way in ways for span in self._finder.find(way.text)]
        open_end = len(text) if spans and not response.finished and ends_in_word(ways[-1].text) else None
        return [span for span in spans if span.end != open_end], [span for span in spans if span.end == open_end]

    @cached_property
    def _finder(self) -> PhraseFinder | DisguiseFinder:
        return PhraseFinder(self.phrases, finds_glued=True) if self.exact else DisguiseFinder(self.phrases)

    @cached_property
    def _near_words(self) -> frozenset[str]:
        words = (skeleton(phrase.text) for phrase in self.phrases if phrase.text.isalpha() and not self.exact)
        return frozenset().union(*(_shortened(word) for word in words if len(word) >= SHORTEST_MISSPELT))

    @cached_property
    def _tokens(self) -> WeakKeyDictionary[Tokenizer, frozenset[int]]:
        return WeakKeyDictionary()


def _shortened(word: str) -> set[str]:
    """The word, and it without any one letter but its first. Two words that share one of these are near."""
    return {word, *(word[:index] + word[index + 1 :] for index in range(1, len(word)))}
