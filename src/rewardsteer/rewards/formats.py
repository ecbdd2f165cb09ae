"""The four ways in which reward models want a conversation and a response."""

from typing import TYPE_CHECKING

from rewardsteer.backends.base import Encoded
from rewardsteer.core.conversation import Conversation, Message
from rewardsteer.core.fields import fill
from rewardsteer.core.tokens import Tokens
from rewardsteer.errors import InputError
from rewardsteer.tokenization.template import Template, template_of
from rewardsteer.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DIALOGUE = "\n\nHuman: {prompt}\n\nAssistant: {response}"
NAMED = ("chat", "pair", "response")
# A trained reward has these keys in its tokenizer_config.json. Without the second, it learnt control tokens as letters.
SAVED_FORMAT = "rewardsteer_format"
SAVED_CONTROLS = "rewardsteer_format_controls"


def check_format(name: str | None) -> None:
    """Refuse a `format` that is neither one of the named ones nor a text with a place for the response."""
    if name is not None and not (isinstance(name, str) and (name in NAMED or "{response}" in name)):
        raise InputError(f"format must be {', '.join(NAMED)} or a text with {{response}} in it, not {name!r}.")


def usual_format(has_template: bool, causal: bool, labels: list[str]) -> str:
    """The format that a model of this kind was most likely trained on."""
    if has_template:
        return "chat"
    if len(labels) > 1:
        return "pair" if entails(labels) else "response"
    return DIALOGUE if causal else "pair"


def entails(labels: list[str]) -> bool:
    """Whether these are the labels of an NLI model, which says whether a first text entails a second."""
    return "entailment" in map(str.casefold, labels)


class Format:
    """Writes a conversation and a response as a reward model's tokens. The texts never become control tokens."""

    def __init__(self, name: str, pretrained: "PreTrainedTokenizerBase", chat_template: str | None) -> None:
        source = template_of(pretrained, chat_template) if name == "chat" else None
        if name == "chat" and source is None:
            raise InputError("This reward model has no chat template: pass chat_template=, or choose another format.")
        saved = pretrained.init_kwargs
        spelt_out = name == saved.get(SAVED_FORMAT) and not saved.get(SAVED_CONTROLS)
        self.name = name
        self.tokenizer = Tokenizer(pretrained, source if name in NAMED or spelt_out else name)
        self.reads_prompt = name in ("chat", "pair") or "{prompt}" in name
        self._has_controls = not spelt_out and len(self.tokenizer.split_controls(name)) > 1
        self._template = Template(pretrained, source, self.tokenizer) if source else None
        self._typed = "token_type_ids" in pretrained.model_input_names
        self._empty = (pretrained.bos_token_id or pretrained.eos_token_id or 0,)

    def save(self, pretrained: "PreTrainedTokenizerBase") -> None:
        """Record this format in a tokenizer that is about to be saved."""
        pretrained.init_kwargs |= {SAVED_FORMAT: self.name, SAVED_CONTROLS: self._has_controls}

    def encode(self, conversation: Conversation, response: str) -> Encoded:
        """The model's input, however long."""
        if self._template:
            return Encoded(self._template.encode([*conversation.messages, Message("assistant", response)]))
        if self.name == "pair":
            return self.encode_pair(conversation.transcript(), response)
        if self.name == "response":
            return self._encode_plain(response)
        prompt, fields = self._prompt(conversation) if self.reads_prompt else ("", {})
        layout = fill(self.name, {"prompt": prompt, "response": "{_response}"})
        fields["_response"] = response
        if self._has_controls:
            return Encoded(self._framed(self._encode_with_controls(layout, fields)))
        return self._encode_plain(fill(layout, fields))

    def encode_pair(self, first: str, second: str) -> Encoded:
        """Two texts as the two segments of one input."""
        tokens, types = self.tokenizer.encode_plain(first, second)
        return Encoded(tokens, types if self._typed else None)

    def _encode_plain(self, text: str) -> Encoded:
        return Encoded(self.tokenizer.encode_plain(text)[0] or self._empty)

    def _encode_with_controls(self, layout: str, fields: dict[str, str]) -> Tokens:
        """Each stretch between control tokens is escaped whole, so that two fields cannot spell one between them."""
        parts = self.tokenizer.split_controls(layout)
        parts[::2] = [self.tokenizer.escape(fill(part, fields)) for part in parts[::2]]
        return self.tokenizer.encode_marked("".join(parts))

    def _framed(self, tokens: Tokens) -> Tokens:
        """`tokens` with what the tokenizer puts around any text, such as BOS, unless the format has already."""
        framed = self.tokenizer.encode_plain("a")[0]
        bare = self.tokenizer.encode_marked("a")
        start = framed.index(bare[0])
        opening, closing = framed[:start], framed[start + len(bare) :]
        opened = tokens if tokens[: len(opening)] == opening else opening + tokens
        return opened if opened[len(opened) - len(closing) :] == closing else opened + closing

    def _prompt(self, conversation: Conversation) -> tuple[str, dict[str, str]]:
        """What stands for {prompt}, and the fields in it.

        Earlier turns are marked as the format marks this one, if it has words between prompt and response.
        """
        before, _, rest = self.name.partition("{prompt}")
        between, _, after = rest.partition("{response}")
        if not (before.strip() and between.strip()):
            return "{_0}", {"_0": conversation.transcript()}
        marks = {"system": ("", "\n\n"), "user": ("", ""), "assistant": (between, self._turn_end(after) + before)}
        turns = {f"_{number}": message for number, message in enumerate(conversation.messages)}
        layout = "".join(f"{{{field}}}".join(marks[turn.role]) for field, turn in turns.items())
        return layout, {field: turn.content for field, turn in turns.items()}

    def _turn_end(self, after_response: str) -> str:
        """The control token that directly follows the response, if one does."""
        parts = self.tokenizer.split_controls(after_response)
        return "".join(parts[:2]) if self._has_controls and len(parts) > 1 and not parts[0].strip() else ""
