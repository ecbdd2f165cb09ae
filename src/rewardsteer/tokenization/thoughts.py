"""Finding a reasoning model's thought among its tokens."""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

from rewardsteer.core.tokens import Tokens
from rewardsteer.tokenization.incremental import Decoded
from rewardsteer.tokenization.tokenizer import Tokenizer


class Thought(NamedTuple):
    """What comes before the answer."""

    text: str = ""
    is_open: bool = False
    answer_start: int | None = 0  # None while a thought is open, or may yet be opened
    overhang: str = ""  # the answer's first characters, where one token holds them and the end of the closing mark
    marked: Decoded | None = None  # the tokens that showed all this, decoded with their marks
    opened_by_prompt: bool = False


class ThoughtReader:
    """Sets a thought apart by the marks around it, each of which may be any number of tokens."""

    def __init__(self, tokenizer: Tokenizer, opening: str, closing: str) -> None:
        self._opening = opening
        self._closing = closing
        self._decode = partial(tokenizer.decode, keep=frozenset(tokenizer.encode_marked(opening + closing)))
        self.first_token = tokenizer.encode_marked(opening)[0]

    def read(self, tokens: Tokens, opened_by_prompt: bool, since: Thought) -> Thought:
        """The thought with which `tokens` begin, reusing what they share with an earlier one."""
        earlier = since.marked if since.opened_by_prompt == opened_by_prompt else None
        if earlier and since.answer_start is not None and earlier.shares(tokens) == len(earlier.tokens):
            return since
        marked = Decoded.of(self._decode, (), tokens, earlier)
        return self._split(marked, opened_by_prompt)._replace(opened_by_prompt=opened_by_prompt)

    def _split(self, marked: Decoded, opened_by_prompt: bool) -> Thought:
        start = marked.text.lstrip()
        if not opened_by_prompt and not start.startswith(self._opening):
            return Thought(answer_start=None if self._opening.startswith(start) else 0, marked=marked)
        text, closed, answer = start.removeprefix(self._opening).partition(self._closing)
        if not closed:
            return Thought(text.strip(), is_open=True, answer_start=None, marked=marked)
        end = len(marked.text) - len(answer)
        count = bisect_left(range(len(marked.tokens)), end, key=lambda n: len(self._cut(marked, n).text))
        marked = self._cut(marked, count)
        return Thought(text.strip(), answer_start=count, overhang=marked.text[end:], marked=marked)

    def _cut(self, marked: Decoded, count: int) -> Decoded:
        return Decoded.of(self._decode, (), marked.tokens[:count], marked)
