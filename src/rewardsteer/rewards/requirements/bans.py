"""Words that an answer must not have."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from rewardsteer.rewards.base import Response
from rewardsteer.rewards.requirements.base import Constraint
from rewardsteer.rewards.requirements.phrases import PhraseIndex, fold, read_phrases
from rewardsteer.tokenization.tokenizer import Tokenizer

MAX_BANS = 5000


class BannedWords(Constraint):
    """1 without these words or phrases, and less with each use."""

    name = "banned_words"
    forbids = True

    def __init__(self, words: Iterable[str], *, inflections: bool = True) -> None:
        self.phrases = read_phrases("BannedWords", words, inflections, MAX_BANS)
        self._index = PhraseIndex(self.phrases)
        self._tokens: WeakKeyDictionary[Tokenizer, frozenset[int]] = WeakKeyDictionary()

    def forbidden_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Those that are a whole banned word by themselves."""
        if tokenizer not in self._tokens:
            words = [text for phrase in self.phrases if phrase.spaced for text in phrase.spellings()]
            ways = {f" {way}" for word in words for way in (word, word.lower(), word.capitalize(), word.upper())}
            self._tokens[tokenizer] = frozenset(
                each[0] for each in map(tokenizer.encode_continuation, ways) if len(each) == 1
            )
        return self._tokens[tokenizer]

    def uses(self, response: Response) -> float:
        """At the very end of unfinished text a word counts half, since it may be the start of another."""
        folded = fold(response.text)
        ends = {match.end() for phrase in self._index.candidates(folded) for match in phrase.pattern.finditer(folded)}
        return len(ends) - (not response.finished and len(folded) in ends) / 2

    def measure(self, response: Response) -> float:
        return 1 / (1 + 2 * self.uses(response))

    def rules_out(self, text: str) -> bool:
        return self.uses(Response(text, finished=False)) >= 1
