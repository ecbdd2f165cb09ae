"""Grammars in llguidance's form, read a byte at a time, which needs no model."""

from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from rewardsteer.core.token_filter import Mask

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class _Bytes:
    """A tokenizer whose tokens are the 256 bytes and an end."""

    eos_token_id = 256
    bos_token_id = None
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    special_token_ids = (256,)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


class Syntax(NamedTuple):
    """A grammar, as the source that llguidance compiles."""

    source: str

    @classmethod
    def of_regex(cls, pattern: str) -> "Syntax":
        """The texts that match all of `pattern`, which is in the syntax of Rust's regex crate."""
        from llguidance import LLMatcher

        return cls(LLMatcher.grammar_from_regex(pattern))

    def problem(self) -> str | None:
        """Why it does not compile, in one line."""
        return " ".join(self.at_start().get_error().split())[:300] or None

    def matcher(self, tokenizer: "LLTokenizer") -> "LLMatcher":
        """A new matcher over the tokens of `tokenizer`."""
        from llguidance import LLMatcher, LLParserLimits

        return LLMatcher(tokenizer, self.source, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def at_start(self) -> "LLMatcher":
        """A new matcher over bytes."""
        return _compiled(self).deep_copy()

    def after(self, text: str) -> "LLMatcher | None":
        """A matcher over bytes that has read `text`, if a text of the grammar can start so."""
        matcher = self.at_start()
        return matcher if consume(matcher, text.encode(errors="replace")) else None


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])


@lru_cache(256)
def _compiled(syntax: Syntax) -> "LLMatcher":
    return syntax.matcher(_byte_tokenizer())


def consume(matcher: "LLMatcher", tokens: bytes | bytearray | tuple[int, ...]) -> bool:
    """Advance `matcher` as far as it allows, and say whether that was all the way."""
    return not tokens or matcher.try_consume_tokens(list(tokens)) == len(tokens)


def next_tokens(matcher: "LLMatcher") -> Mask:
    """The tokens that `matcher` allows next."""
    return int.from_bytes(matcher.compute_bitmask(), "little")
