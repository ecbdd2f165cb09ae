"""All the requirements of one request."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import TypeVar

from rewardsteer.core.conversation import Conversation
from rewardsteer.core.prose import count_words, ends_sentence, line_ends, sentence_ends
from rewardsteer.errors import InputError, RewardError
from rewardsteer.rewards.base import Context, Response
from rewardsteer.rewards.requirements.base import Requirement, Threshold
from rewardsteer.rewards.requirements.constraints import BannedWords, Constraint, Keywords, MaxWords, Regex
from rewardsteer.rewards.requirements.phrases import Phrase
from rewardsteer.tokenization.tokenizer import Tokenizer

R = TypeVar("R", bound=Requirement)

MAX_REQUIREMENTS = 64


class Requirements:
    def __init__(self, items: Sequence[Requirement] = (), prefill: str = "") -> None:
        if len(items) > MAX_REQUIREMENTS:
            raise InputError(f"A request takes at most {MAX_REQUIREMENTS} requirements, not {len(items)}.")
        self.items = tuple(items)
        self.constraints = self._of(Constraint)
        self.word_limit = min((each.limit for each in self._of(MaxWords)), default=math.inf)
        # These say what the whole answer must be like, so an answer that is cut short does not do.
        self.need_an_ending = bool(self._of(Keywords) or self._of(MaxWords))
        self.have_a_pattern = bool(self._of(Regex))
        self._refuse_contradictions(prefill)

    def __bool__(self) -> bool:
        return bool(self.items)

    def missing(self, text: str) -> list[Phrase]:
        return [phrase for each in self._of(Keywords) for phrase in each.missing(text)]

    def told(self, conversation: Conversation) -> Conversation:
        """With a request for the keywords that it never mentions. No search can make a model bring them up well."""
        if not (unmentioned := self.missing(conversation.transcript() + "\n" + conversation.prefill)):
            return conversation
        length = f" and at most {self.word_limit} words" if self.word_limit < math.inf else ""
        words = " and ".join(f'"{phrase.text}"' for phrase in unmentioned)
        # Placed last, small models repeat the sentence as their answer.
        return conversation.with_instruction(
            f"In your answer, use the words {words}{length}.\n\n{conversation.instruction}"
        )

    def banned_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """What need never be sampled. A keyword may be spelt with such a token, as "catnip" is with "cat"."""
        banned = frozenset[int]().union(*(each.forbidden_tokens(tokenizer) for each in self._of(BannedWords)))
        spellings = [text for phrase in self.missing("") for text in phrase.spellings()] if banned else []
        return banned.difference(*(tokenizer.encode_continuation(f" {text}") for text in spellings))

    def rule_out(self, text: str) -> bool:
        return any(each.rules_out(text) for each in self.constraints)

    def overrun(self, text: str) -> bool:
        return self.word_limit < math.inf and count_words(text) > self.word_limit

    def dodges_limit(self, wanted: str, taken: Response) -> bool:
        """When the word that the model wants has no room, any token but an ending only joins it to the last word."""
        return self.overrun(wanted) and not (taken.finished or ends_sentence(taken.text))

    def break_a_ban(self, text: str) -> bool:
        return any(each.uses(Response(text)) for each in self._of(BannedWords))

    @staticmethod
    def fewest_words(phrases: Sequence[Phrase]) -> int:
        """A lower bound: phrases may overlap, and two keywords may share a form."""
        seen: set[str] = set()
        count = 0
        for forms in (forms for phrase in phrases for forms in phrase.words):
            count += seen.isdisjoint(forms)
            seen.update(forms)
        return count

    async def shortfalls(self, responses: Sequence[Response], context: Context) -> list[float]:
        """0 for a response that meets them all; each one that it misses adds up to 1."""
        scores = [await each.checked(responses, context) for each in self.items]
        return [sum(1 - own[index] for own in scores) for index in range(len(responses))]

    async def failed(self, text: str, context: Context) -> list[Requirement]:
        return [each for each in self.items if await each.checked([Response(text)], context) != [1.0]]

    async def unmet(self, text: str, context: Context) -> list[str]:
        return [_describe(each, text) for each in await self.failed(text, context)]

    def checkpoints(self, text: str) -> list[int]:
        """Where `text` may be cut to show its start. Under a word limit, it must also be possible to end there."""
        if not all(each.judges_prefixes for each in self.items):
            return []
        return sorted({*sentence_ends(text), *(() if self._of(MaxWords) else line_ends(text))})

    async def pass_start(self, start: str, context: Context) -> bool:
        try:
            return not await self.failed(start, context)
        except RewardError:  # Only the final text's errors count, or streaming would change the outcome.
            return False

    def _of(self, kind: type[R]) -> list[R]:
        return [each for each in self.items if isinstance(each, kind)]

    def _refuse_contradictions(self, prefill: str) -> None:
        for each in self.constraints:
            if each.rules_out(prefill):
                raise InputError(f"The given start of the answer already breaks {each.name}: change one of them.")
        wanted = self.missing(prefill)
        for phrase in wanted:
            if any(all(ban.uses(Response(text)) for text in phrase.spellings()) for ban in self._of(BannedWords)):
                raise InputError(f"{phrase.text!r} is both required and banned: remove it from one list.")
        needed = max(count_words(prefill) - 1, 0) + self.fewest_words(wanted)
        if needed > self.word_limit:
            raise InputError(f"The keywords need {needed} words and the limit is {self.word_limit}: raise it.")
        _refuse_impossible(self._of(Threshold))


def _refuse_impossible(thresholds: list[Threshold]) -> None:
    for each in thresholds:
        low, high = each.reward.bounds
        if not each.allows(low if each.is_cap else high):
            raise InputError(f"{each.name} can never hold, as its scores run from {low:g} to {high:g}: change it.")
    for a, b in combinations(thresholds, 2):
        if a.reward is b.reward and a.is_cap != b.is_cap and not (a.allows(b.limit) and b.allows(a.limit)):
            raise InputError(f"{a.name} contradicts {b.name}: change one of them.")


def _describe(requirement: Requirement, text: str) -> str:
    if isinstance(requirement, Keywords):
        return f"keywords: {', '.join(phrase.text for phrase in requirement.missing(text))}"
    return f"max_words: {requirement.limit}" if isinstance(requirement, MaxWords) else requirement.name
