"""A policy's tokens as bytes, and a grammar's place in an answer that is made of them."""

import re
import threading
from copy import copy
from functools import lru_cache
from typing import ClassVar
from weakref import WeakKeyDictionary

from rewardsteer.core.token_filter import Mask, mask_of
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import ModelError, summary
from rewardsteer.rewards.requirements.structure.endings import short_ending
from rewardsteer.rewards.requirements.structure.syntax import Syntax, consume, next_tokens
from rewardsteer.tokenization.chat import Chat


class Vocabulary:
    """The bytes of each of a policy's tokens. Building one takes a moment, so get it from `of`."""

    _known: ClassVar[WeakKeyDictionary[Chat, "Vocabulary"]] = WeakKeyDictionary()
    _building = threading.Lock()

    def __init__(self, chat: Chat) -> None:
        from llguidance import LLTokenizer

        if not chat.end_tokens:
            raise ModelError("A structured answer needs an end token, and this model has none: set its eos_token_id.")
        self.end_tokens = chat.end_tokens
        self.end_token = min(chat.end_tokens)
        try:
            self.tokenizer = LLTokenizer(chat.tokenizer.description, eos_token=sorted(chat.end_tokens))
        except ValueError as error:
            raise ModelError(f"A structured answer needs a tokenizer that spells bytes ({summary(error)}).") from None
        self.spellings = [
            b"" if self.tokenizer.is_special_token(token) else self.tokenizer.decode_bytes([token])
            for token in range(self.tokenizer.vocab_size)
        ]
        self.matching = lru_cache(256)(self._matching)

    @classmethod
    def of(cls, chat: Chat) -> "Vocabulary":
        """The one for this policy."""
        with cls._building:
            if chat not in cls._known:
                cls._known[chat] = cls(chat)
            return cls._known[chat]

    def spell(self, *tokens: int) -> bytes:
        """The bytes of `tokens`. A model may have more tokens than its tokenizer, and those spell nothing."""
        return b"".join(self.spellings[token] for token in tokens if token < len(self.spellings))

    def encode(self, text: bytes) -> Tokens:
        """The usual tokens for `text` in the middle of an answer."""
        return tuple(self.tokenizer.tokenize_bytes(text))

    def _matching(self, pattern: bytes) -> Mask:
        search = re.compile(pattern).search
        return mask_of(token for token, spelling in enumerate(self.spellings) if search(spelling))


class Parse:
    """How far an answer has come in a grammar. It is followed over tokens for masks, and over bytes for endings."""

    def __init__(self, syntax: Syntax, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._by_token = syntax.matcher(vocabulary.tokenizer)
        self._by_byte = syntax.at_start()
        self._unread = b""  # by the byte matcher, which most answers never need
        self.is_broken = self._by_token.is_error()

    @property
    def is_complete(self) -> bool:
        """Whether the answer may end here."""
        return not self.is_broken and self._by_token.is_accepting()

    def fork(self) -> "Parse":
        """An independent copy."""
        twin = copy(self)
        twin._by_token = self._by_token.deep_copy()
        twin._by_byte = self._by_byte.deep_copy()
        return twin

    def extend(self, tokens: Tokens) -> None:
        """Read `tokens`. One that the grammar does not allow breaks it for good."""
        self.is_broken = self.is_broken or not consume(self._by_token, tokens)
        self._unread += self._vocabulary.spell(*tokens)

    def forced(self) -> int | None:
        """The next token if there is no choice, which is the end once the grammar is finished or broken."""
        if self.is_broken or self._by_token.is_stopped():
            return self._vocabulary.end_token
        return next(iter(self._by_token.compute_ff_tokens()), None)

    def allowed(self) -> Mask:
        """The tokens that may come next."""
        return next_tokens(self._by_token)

    def ending_after(self, piece: bytes, most: int) -> bytes | None:
        """Up to about `most` bytes that would complete the answer if `piece` came next."""
        consume(self._by_byte, self._unread)
        self._unread = b""
        matcher = self._by_byte.deep_copy()
        return short_ending(matcher, most) if consume(matcher, piece) else None
