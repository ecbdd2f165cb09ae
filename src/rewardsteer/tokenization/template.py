"""Applies a chat template so that the messages' text stays text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rewardsteer.core.conversation import Message
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError, summary
from rewardsteer.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def template_of(pretrained: "PreTrainedTokenizerBase", given: str | None) -> str | None:
    if given is not None and "{" not in given:
        raise InputError("chat_template must be the Jinja template itself, not a name or a path.")
    return given or (pretrained.get_chat_template() if pretrained.chat_template else None)


class Template:
    def __init__(self, pretrained: "PreTrainedTokenizerBase", source: str, tokenizer: Tokenizer) -> None:
        self._pretrained, self._source, self._tokenizer = pretrained, source, tokenizer
        self._keeps_system = self._shows_system_turn()

    def encode(self, messages: Sequence[Message], **options: bool) -> Tokens:
        if messages[0].role == "system" and not self._keeps_system:
            system, first, *rest = messages
            messages = [Message(first.role, f"{system.content}\n\n{first.content}"), *rest]
        try:
            text = self._render(
                [Message(role, self._tokenizer.escape(content)) for role, content in messages], **options
            )
        except Exception as error:  # A template can raise whatever it likes.
            raise InputError(f"The chat template refuses these messages ({summary(error)}): change them.") from None
        return self._tokenizer.encode_marked(text)

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        chat = [message._asdict() for message in messages]
        return str(self._pretrained.apply_chat_template(chat, chat_template=self._source, tokenize=False, **options))

    def _shows_system_turn(self) -> bool:
        """Some templates raise on a system turn, and some drop it without a word."""
        mark = "the system turn's own words"
        try:
            return mark in self._render([Message("system", mark), Message("user", "?"), Message("assistant", "!")])
        except Exception:
            return False
