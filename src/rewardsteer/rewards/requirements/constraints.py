"""Rules about the text itself. Each serves as a soft reward and as a hard requirement."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import regex

from rewardsteer.core.conversation import check_text
from rewardsteer.errors import InputError, RewardError, check_integer
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.requirements.base import Requirement
from rewardsteer.rewards.requirements.words import Phrase, PhraseIndex, count_words, fold
from rewardsteer.tokenization.tokenizer import Tokenizer

MAX_KEYWORDS, MAX_BANS, MAX_PHRASE, MAX_PATTERN = 100, 5000, 200, 10_000
MAX_REPEATS = 100_000


class Constraint(Requirement):
    """Quick enough to check on every token."""

    judges_prefixes = True

    def measure(self, response: Response) -> float:
        raise NotImplementedError

    def rules_out(self, text: str) -> bool:
        """Whether no continuation of the unfinished `text` can meet it."""
        return False

    async def evaluate(self, responses: Sequence[Response], context: Context) -> list[float]:
        return await asyncio.to_thread(lambda: [self.measure(response) for response in responses])


class Keywords(Constraint):
    """The share of these words or phrases that the answer has."""

    name = "keywords"

    def __init__(self, keywords: Iterable[str], *, inflections: bool = True) -> None:
        self.phrases = _phrases("Keywords", keywords, inflections, MAX_KEYWORDS)

    def missing(self, text: str) -> list[Phrase]:
        folded = fold(text)
        return [phrase for phrase in self.phrases if not phrase.pattern.search(folded)]

    def measure(self, response: Response) -> float:
        return 1 - len(self.missing(response.text)) / len(self.phrases)


class BannedWords(Constraint):
    """1 without these words or phrases, and less with each use."""

    name = "banned_words"

    def __init__(self, words: Iterable[str], *, inflections: bool = True) -> None:
        self.phrases = _phrases("BannedWords", words, inflections, MAX_BANS)
        self._index = PhraseIndex(self.phrases)
        self._tokens: WeakKeyDictionary[Tokenizer, frozenset[int]] = WeakKeyDictionary()

    def tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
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


class MaxWords(Constraint):
    """1 within the limit, and less the further past it."""

    name = "max_words"

    def __init__(self, limit: int) -> None:
        check_integer("The word limit", limit, 1, 1_000_000)
        self.limit = limit

    def measure(self, response: Response) -> float:
        words = count_words(response.text)
        return 1.0 if words <= self.limit else self.limit / words / 2

    def rules_out(self, text: str) -> bool:
        return count_words(text) > self.limit


class Regex(Constraint):
    """1 if the pattern is found in the answer, and a half if more text could still make it so."""

    name = "regex"
    judges_prefixes = False  # More text can undo a match.
    match_seconds = 1.0

    def __init__(self, pattern: str) -> None:
        if len(check_text("The pattern", pattern)) > MAX_PATTERN:
            raise InputError(f"The pattern has more than {MAX_PATTERN:,} characters: shorten it.")
        if _repeats(pattern) > MAX_REPEATS:
            raise InputError(f"The pattern repeats something more than {MAX_REPEATS:,} times: lower the count.")
        try:
            self._pattern = regex.compile(pattern)
        except (regex.error, RecursionError) as error:
            raise InputError(f"The pattern {pattern[:60]!r} is not a regular expression: {error}.") from None

    def measure(self, response: Response) -> float:
        return 1.0 if self._search(response.text, partial=False) else 0.0 if self.rules_out(response.text) else 0.5

    def rules_out(self, text: str) -> bool:
        return not self._search(text, partial=True)

    def _search(self, text: str, partial: bool) -> bool:
        try:
            return self._pattern.search(text, partial=partial, timeout=self.match_seconds, concurrent=True) is not None
        except TimeoutError:
            raise RewardError("The pattern took over a second on one answer: remove its nested repeats.") from None


def _repeats(pattern: str) -> int:
    """An upper bound on how far compiling unrolls the pattern, which no timeout covers. Only groups can nest."""
    counts = [(bool(group), int(count)) for group, count in regex.findall(r"(\)\s*)?\{\s*(\d{1,99})", pattern)]
    largest = max((count for of_group, count in counts if not of_group), default=1)
    return max(largest, 1) * math.prod(max(count, 1) for of_group, count in counts if of_group)


def _phrases(owner: str, given: Iterable[str], inflect: bool, most: int) -> list[Phrase]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f'{owner} takes a list, as in {owner}(["one", "two words"]).')
    texts = {" ".join(fold(check_text(f"Each of {owner}", text)).split()): text for text in given}
    if not texts or "" in texts:
        raise InputError(f"{owner} needs at least one word, and none may be empty.")
    if len(texts) > most or max(map(len, texts)) > MAX_PHRASE:
        raise InputError(f"{owner} takes at most {most:,} phrases of at most {MAX_PHRASE} characters.")
    return [Phrase(text, inflect) for text in texts.values()]
