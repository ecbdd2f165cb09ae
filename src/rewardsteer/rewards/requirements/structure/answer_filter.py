"""Keeps a filter away from a reasoning model's thoughts."""

from collections.abc import Callable
from functools import partial

from rewardsteer.backends.base import Backend, token_backend
from rewardsteer.core.token_filter import ANY_TOKEN, FilterState, Mask, TokenFilter, allows
from rewardsteer.core.tokens import Tokens
from rewardsteer.rewards.base import Context
from rewardsteer.tokenization.chat import Chat, EncodedPrompt


class AnswerFilter(TokenFilter):
    """A filter for the answer alone. Subclasses write `start_answer`."""

    def __init__(self, chat: Chat, prompt: EncodedPrompt) -> None:
        self.chat = chat
        self.prompt = prompt

    def start_answer(self, thought: Tokens, tokens: Tokens) -> FilterState:
        """The state after a finished `thought`, which may be empty, and the answer's first `tokens`."""
        raise NotImplementedError

    def start(self, prompt: Tokens, answer: Tokens) -> FilterState:
        """The state after `answer`. Whether to think at all is left to the model."""
        opener = self.prompt.thought_opener
        if not answer and opener is not None and not self.prompt.in_thought:
            return Prelude(1 << opener, partial(self.start_answer, (), ()), lambda token: self.start(prompt, (token,)))
        length = self.thought_length(answer)
        return _Thinking(self, answer) if length is None else self.start_answer(answer[:length], answer[length:])

    def thought_length(self, tokens: Tokens) -> int | None:
        """How many of the generated `tokens` come before the answer, or None while the model thinks."""
        if self.prompt.in_thought or tokens[:1] == (self.prompt.thought_opener,):
            return self.chat.read(self.prompt, tokens).answer_start
        return 0


class Prelude(FilterState):
    """A position where the model may take one of a few tokens that are no part of the answer.

    It chooses among all tokens, since a mask would inflate those few. If it wants another, the answer starts.
    """

    def __init__(self, optional: Mask, skip: Callable[[], FilterState], take: Callable[[int], FilterState]) -> None:
        self._optional = optional
        self._skip = skip
        self._take = take

    def allowed(self) -> Mask:
        return self._optional

    def cues(self) -> Mask:
        return ANY_TOKEN

    def review(self, token: int) -> FilterState | None:
        return None if allows(self._optional, token) else self._skip()

    def append(self, token: int) -> FilterState:
        return self._take(token)


class _Thinking(FilterState):
    def __init__(self, owner: AnswerFilter, tokens: Tokens) -> None:
        self._owner = owner
        self._tokens = tokens
        self._reading = owner.chat.read(owner.prompt, tokens)

    def append(self, token: int) -> FilterState | None:
        self._tokens += (token,)
        self._reading = self._owner.chat.read(self._owner.prompt, self._tokens, self._reading)
        length = self._reading.answer_start
        return None if length is None else self._owner.start_answer(self._tokens[:length], self._tokens[length:])


def backend_of(context: Context) -> Backend:
    """The policy of a search that asks for filters."""
    assert context.policy is not None
    return token_backend(context.policy)
