"""Finds where a tool call begins among an answer's tokens."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rewardsteer.core.stops import before_any_stop
from rewardsteer.core.tokens import Tokens
from rewardsteer.tokenization.call_format import CallFormat
from rewardsteer.tokenization.incremental import Decoded
from rewardsteer.tokenization.thought_marks import ThoughtMarks
from rewardsteer.tokenization.thoughts import Thought
from rewardsteer.tokenization.tokenizer import Tokenizer


class Finding(NamedTuple):
    """How many tokens come before the first call, if there is one, and the decoded tokens that showed it."""

    call_start: int | None = None
    marked: Decoded | None = None


class CallFinder:
    """Looks for the `openers` of calls in one `format`, outside the model's thought."""

    def __init__(
        self, tokenizer: Tokenizer, format: CallFormat, openers: Sequence[str], marks: ThoughtMarks | None
    ) -> None:
        self.format = format
        self._tokenizer = tokenizer
        self._marks = marks
        self._opener = re.compile("|".join(map(re.escape, openers)))
        # What an answer's text has of each opener, since it leaves out special tokens.
        self._visible = [text for each in openers if (text := tokenizer.decode(tokenizer.encode_marked(each)).strip())]

    def find(self, tokens: Tokens, thought: Thought, since: Finding) -> Finding:
        """The first call in `tokens`, which begin with `thought`. It reuses what they share with an earlier finding."""
        if thought.is_open and not (self._marks and self._marks.header):
            return since._replace(call_start=None)
        start = thought.answer_start or 0
        marked = Decoded.of(self._tokenizer.decode_marked, (), tokens[start:], since.marked)
        found = self._opener.search(marked.text, self._after_thought(marked.text) if thought.is_open else 0)
        if found is None:
            return Finding(None, marked)
        before = marked
        while len(before.text) > found.start():
            before = Decoded.of(self._tokenizer.decode_marked, (), before.tokens[:-1], before)
        return Finding(start + len(before.tokens), marked)

    def before_call(self, text: str) -> str:
        """An answer's text without the opener that it ends with."""
        return text[: min((at for opener in self._visible if (at := text.find(opener)) >= 0), default=None)]

    def before_any_opener(self, text: str) -> str:
        """An answer's text without an ending that more text could turn into an opener."""
        return before_any_stop(text, self._visible)

    def _after_thought(self, text: str) -> int:
        """On channels, a call comes in place of the header that would end what is set apart."""
        assert self._marks
        opened = text.rfind(self._marks.opening.strip())
        closed = text.find(self._marks.closing, max(opened, 0))
        return 0 if opened < 0 else len(text) if closed < 0 else closed
