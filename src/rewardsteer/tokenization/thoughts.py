"""Finding a reasoning model's thought among its tokens."""

import re
from bisect import bisect_left
from functools import partial
from typing import NamedTuple

from rewardsteer.core.tokens import Tokens, common_prefix_length
from rewardsteer.tokenization.incremental import Decoded
from rewardsteer.tokenization.thought_marks import ThoughtMarks
from rewardsteer.tokenization.tokenizer import BROKEN, Tokenizer


class Thought(NamedTuple):
    """What comes before the answer."""

    text: str = ""
    is_open: bool = False  # also part of the way through the opening mark
    has_begun: bool = False
    answer_start: int | None = 0  # None while a thought is open, or may yet be opened
    overhang: str = ""  # the answer's first characters, where one token holds them and the end of the last mark
    marked: Decoded | None = None  # the tokens that showed all this, decoded with their marks
    opened_by_prompt: bool = False


class ThoughtReader:
    """Sets a thought apart by its marks. Only one that comes before any of the answer counts."""

    def __init__(self, tokenizer: Tokenizer, marks: ThoughtMarks) -> None:
        self.marks = marks
        self.opening_tokens = tokenizer.encode_marked(marks.opening)
        self.ending_tokens = tokenizer.encode_marked(marks.ending)
        self._decode = partial(tokenizer.decode, keep=frozenset(self.opening_tokens + self.ending_tokens))
        self._opening = marks.opening.strip()
        header = marks.header.strip()
        # On channels, all that precedes the answer's header is set apart, whichever channel it is on.
        self._beginning = header[: common_prefix_length(header, self._opening)] or header or self._opening
        name, bracket, rest = header.rpartition("<")
        # A header may say more after the channel's name, such as the answer's content type.
        any_header = re.escape(name) + (".{0,40}?" if name else "") + re.escape(bracket + rest)
        self._end = re.compile(any_header or re.escape(marks.closing))

    def read(self, tokens: Tokens, opened_by_prompt: bool, since: Thought) -> Thought:
        """The thought with which `tokens` begin, reusing what they share with an earlier one."""
        earlier = since.marked if since.opened_by_prompt == opened_by_prompt else None
        if earlier and since.answer_start is not None and earlier.shares(tokens) == len(earlier.tokens):
            return since
        marked = Decoded.of(self._decode, (), tokens, earlier)
        return self._split(marked, opened_by_prompt)._replace(opened_by_prompt=opened_by_prompt)

    def _split(self, marked: Decoded, opened_by_prompt: bool) -> Thought:
        text = marked.text.lstrip()
        if opened_by_prompt:
            text = self._opening + text.removeprefix(self._opening)
        if not text.startswith((self._opening, self._beginning)):
            if self._opening.startswith(text) or self._beginning.startswith(text):
                return Thought(is_open=bool(text), answer_start=None, marked=marked)
            return Thought(marked=marked)
        end = self._end.search(text)
        if end is None:
            return Thought(self._said_in(text), is_open=True, has_begun=True, answer_start=None, marked=marked)
        offset = len(marked.text) - (len(text) - end.end())
        count = bisect_left(range(len(marked.tokens)), offset, key=lambda n: len(self._cut(marked, n).text))
        marked = self._cut(marked, count)
        said = self._said_in(text[: end.start()])
        return Thought(said, has_begun=True, answer_start=count, overhang=marked.text[offset:], marked=marked)

    def _said_in(self, text: str) -> str:
        """The thoughts without their marks, and without a character that a budget cut in two."""
        thoughts = (part.partition(self.marks.closing)[0] for part in text.split(self._opening)[1:])
        return "\n\n".join(thought.strip().rstrip(BROKEN) for thought in thoughts).strip()

    def _cut(self, marked: Decoded, count: int) -> Decoded:
        return Decoded.of(self._decode, (), marked.tokens[:count], marked)
