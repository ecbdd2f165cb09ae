"""Text to token ids and back, with control tokens kept apart from text that only looks like them."""

import json
import re
import secrets
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain, groupby, pairwise
from typing import TYPE_CHECKING

from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import ModelError
from rewardsteer.tokenization.cache import EncodingCache

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase

ESCAPE = "\ud800"  # A lone surrogate, which no valid text has.
PLACEHOLDER = (
    f"\ufdd0{secrets.token_hex(16)}"  # The tokenizers library needs valid text, so this one cannot be guessed.
)
BROKEN = "\ufffd"
LEAD = "0\n"  # Tokenizers treat the start of a text differently, and this seldom merges with what follows it.


class Tokenizer:
    """A fast tokenizer that is safe to share between threads. Added tokens in `template` count as control tokens."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: str | None = None) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{type(tokenizer).__name__} is not a fast tokenizer: pass one with a tokenizer.json.")
        self.description: str = tokenizer.backend_tokenizer.to_str()
        self._full = _build(self.description)
        added = self._full.get_added_tokens_decoder()
        self._controls = {
            token.content: (number, token)
            for number, token in added.items()
            if token.special or (len(token.content.strip()) > 1 and token.content in (template or ""))
        }
        self._special = frozenset(number for number, token in added.items() if token.special)
        fallback = [self._full.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        self._bytes = [token or 0 for token in fallback] if any(fallback) else []
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # A conversation's turns come back in every text that a reward reads, so they are encoded once.
        self._parts: EncodingCache[Tokens] = EncodingCache(len)

    def token_id(self, token: str) -> int | None:
        """The id of a token of the vocabulary, if it is one."""
        number: int | None = self._full.token_to_id(token)
        return number

    def escape(self, text: str) -> str:
        """Mark `text` so that `encode_marked` finds no control token in it."""
        return self._control.sub(lambda match: ESCAPE.join(match[0]) + ESCAPE, text)

    def split_controls(self, text: str) -> list[str]:
        """`text` in parts, of which every second one is a control token."""
        return re.split(f"({self._control.pattern})", text)

    def encode_marked(self, text: str) -> Tokens:
        """A rendered template: its own control tokens count, escaped ones are text, and none is added."""
        starts = [0, *(self._start_of(match) for match in self._control.finditer(text)), len(text)]
        return tuple(chain.from_iterable(self._encode_part(text[a:b]) for a, b in pairwise(starts) if a < b))

    def encode_plain(self, text: str, pair: str | None = None) -> tuple[Tokens, Tokens]:
        """Ids and token types of plain text, framed as the tokenizer frames it (BOS, or CLS and SEP)."""
        [encoding] = self._for(text + (pair or "")).encode_batch_fast([text if pair is None else (text, pair)])
        return tuple(encoding.ids), tuple(encoding.type_ids)

    def encode_continuation(self, text: str) -> Tokens:
        """The tokens that spell `text` in the middle of an answer."""
        lead, whole = (self.encode_marked(self.escape(LEAD + part)) for part in ("", text))
        return whole[len(lead) :] if whole[: len(lead)] == lead else self.encode_marked(self.escape(text))

    def single_tokens(self, texts: list[str]) -> frozenset[int]:
        """The tokens that spell one of `texts` by themselves in the middle of an answer."""
        lead, *wholes = self._full.encode_batch_fast([LEAD + text for text in ["", *texts]], add_special_tokens=False)
        return frozenset(whole.ids[-1] for whole in wholes if whole.ids[:-1] == lead.ids) - self._special

    def offsets(self, text: str) -> list[int]:
        """Where each of the tokens of plain `text` starts."""
        return [start for start, _ in self._for(text).encode_batch([text], add_special_tokens=False)[0].offsets]

    def decode(self, tokens: Tokens, keep: frozenset[int] = frozenset()) -> str:
        """The text, without special tokens (but for `keep`) or a last character whose bytes are not all there yet."""
        shown = [token for token in tokens if token not in self._special or token in keep]
        text: str = self._full.decode(shown, skip_special_tokens=False)
        if BROKEN in text and self._bytes:
            text = self._full.decode(list(self._without_stray_bytes(shown)), skip_special_tokens=False)
        return text.rstrip(BROKEN)

    def decode_marked(self, tokens: Tokens) -> str:
        """The text, with its special tokens."""
        return self.decode(tokens, self._special)

    def spell(self, token: int) -> str:
        """One token's text in the middle of an answer, special or not. Part of a character is no text."""
        lead = self.encode_marked(LEAD)
        return self.decode_marked((*lead, token))[len(self.decode(lead)) :]

    def _without_stray_bytes(self, tokens: list[int]) -> Iterator[int]:
        """One stray byte makes a byte-fallback decoder spoil the whole characters next to it."""
        for are_bytes, run in groupby(tokens, self._bytes.__contains__):
            if are_bytes:
                whole = bytes(map(self._bytes.index, run)).decode(errors="ignore")
                yield from (self._bytes[byte] for byte in whole.encode())
            else:
                yield from run

    def _for(self, plain: str) -> "tokenizers.Tokenizer":
        return self._literal if self._control.search(plain) else self._full

    def _start_of(self, control: re.Match[str]) -> int:
        start = control.start()
        return len(control.string[:start].rstrip()) if self._controls[control[0]][1].lstrip else start

    def _encode_part(self, part: str) -> Tokens:
        return self._parts.get(part, len(part), partial(self._encode_new_part, part))

    def _encode_new_part(self, part: str) -> Tokens:
        """`part` has at most one control token, at its start."""
        if ESCAPE not in part:
            return tuple(self._full.encode_batch_fast([part], add_special_tokens=False)[0].ids)
        control = self._control.search(part)
        # The placeholder stands in for the control token, since tokenizers treat the start of a text differently.
        text = PLACEHOLDER + part[control.end() :] if control else part
        tokens = self._literal.encode_batch_fast([text.replace(ESCAPE, "")], add_special_tokens=False)[0].ids
        placeholder = self._literal.token_to_id(PLACEHOLDER)
        own = tuple(token for token in tokens if token != placeholder)
        return (self._controls[control[0]][0], *own) if control else own

    @cached_property
    def _literal(self) -> "tokenizers.Tokenizer":
        """The same tokenizer without its added tokens, which spells them out instead."""
        tokenizer = _build(json.dumps(json.loads(self.description) | {"added_tokens": []}))
        tokenizer.add_special_tokens([PLACEHOLDER])
        return tokenizer


def _build(description: str) -> "tokenizers.Tokenizer":
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(description)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
