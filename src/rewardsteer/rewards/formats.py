"""The four ways in which reward models want a conversation and a response."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from rewardsteer.backends.base import Encoded
from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.errors import InputError
from rewardsteer.tokenization.template import Template, template_of
from rewardsteer.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DIALOGUE = "\n\nHuman: {prompt}\n\nAssistant: {response}"
SAVED_FORMAT = "rewardsteer_format"  # A trained reward has this key in its tokenizer_config.json.
NAMED = ("chat", "pair", "response")


def check_format(name: str | None) -> None:
    if name is not None and name not in NAMED and "{response}" not in name:
        raise InputError(f"format must be {', '.join(NAMED)} or a text with {{response}} in it, not {name!r}.")


def usual_format(has_template: bool, causal: bool, logits: int) -> str:
    if has_template:
        return "chat"
    if logits > 1:
        return "response"
    return DIALOGUE if causal else "pair"


class Format:
    def __init__(self, name: str, pretrained: "PreTrainedTokenizerBase", chat_template: str | None) -> None:
        source = template_of(pretrained, chat_template) if name == "chat" else None
        if name == "chat" and source is None:
            raise InputError("This reward model has no chat template: pass chat_template=, or choose another format.")
        self.name, self.tokenizer = name, Tokenizer(pretrained, source)
        self.reads_prompt = name in ("chat", "pair") or "{prompt}" in name
        self._template = Template(pretrained, source, self.tokenizer) if source else None
        self._typed = "token_type_ids" in pretrained.model_input_names
        self._empty = (pretrained.bos_token_id or pretrained.eos_token_id or 0,)

    def encode(self, conversation: Conversation, response: str) -> Encoded:
        if self._template:
            return Encoded(self._template.encode([*conversation.messages, Message("assistant", response)]))
        if self.name == "pair":
            tokens, types = self.tokenizer.encode_plain(conversation.transcript(), response)
            return Encoded(tokens, types if self._typed else None)
        text = response if self.name == "response" else self._fill(conversation, response)
        return Encoded(self.tokenizer.encode_plain(text)[0] or self._empty)

    def _fill(self, conversation: Conversation, response: str) -> str:
        """In one pass, so that braces in the texts are never read as fields."""
        fields: dict[str, Callable[[], str]] = {
            "prompt": lambda: self._prompt(conversation),
            "response": lambda: response,
        }
        return re.sub(r"\{(prompt|response)\}", lambda field: fields[field[1]](), self.name)

    def _prompt(self, conversation: Conversation) -> str:
        """Earlier turns are marked as the format marks this one, if it has words between prompt and response."""
        before, _, rest = self.name.partition("{prompt}")
        between = rest.partition("{response}")[0]
        if not (before.strip() and between.strip()):
            return conversation.transcript()
        marks = {"system": ("", "\n\n"), "user": ("", ""), "assistant": (between, before)}
        return "".join(content.join(marks[role]) for role, content in conversation.messages)
