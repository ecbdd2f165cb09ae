"""Applies a chat template so that the messages' text stays text."""

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rewardsteer.core.conversation import Message, check_text
from rewardsteer.core.tokens import Tokens
from rewardsteer.core.tools import Tool, ToolStep
from rewardsteer.errors import InputError, summary
from rewardsteer.tokenization.tokenizer import ESCAPE, Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Variables = Mapping[str, Any]

# Digits, which come through a template that changes case or writes JSON.
_MARKS = {"system": "7301958", "user": "4862071", "assistant": "9154306"}
# For each role, the shortest conversation in which a template should show its text.
_PROBES = {"user": ("user",), "assistant": ("user", "assistant"), "system": ("system", "user", "assistant")}


def template_of(pretrained: "PreTrainedTokenizerBase", given: str | None) -> str | None:
    """The Jinja source of the given template, or else of the tokenizer's own, if it has one."""
    if given is not None and "{" not in given:
        raise InputError("chat_template must be the Jinja template itself, not a name or a path.")
    return given or (pretrained.get_chat_template() if pretrained.chat_template else None)


class Template:
    """A chat template, tried once to learn how it wants its messages. It must show the text of `main_role`."""

    def __init__(
        self, pretrained: "PreTrainedTokenizerBase", source: str, tokenizer: Tokenizer, main_role: str = "assistant"
    ) -> None:
        self._pretrained = pretrained
        self.source = source
        self._tokenizer = tokenizer
        own_names = inspect.signature(pretrained.apply_chat_template).parameters.keys() - {"documents"}
        self._reserved = {*own_names, "messages", "conversations", "self"}
        # Given a string, a template that reads typed parts may raise, but more often shows an empty conversation.
        shown = {in_parts: {role: self._shows(role, in_parts) for role in _PROBES} for in_parts in (False, True)}
        self._in_parts = max(shown, key=lambda form: (bool(shown[form]["user"]), bool(shown[form]["assistant"])))
        self._shown = shown[self._in_parts]
        self._check_shown(main_role)

    def encode(self, messages: Sequence[Message], variables: Variables | None = None, **options: bool) -> Tokens:
        """The tokens of `render`."""
        return self._tokenizer.encode_marked(self.render(messages, variables, (), **options))

    def render(
        self,
        turns: Sequence[Message | ToolStep],
        variables: Variables | None = None,
        tools: Sequence[Tool] = (),
        **options: bool,
    ) -> str:
        """The template's text, marked for `Tokenizer.encode_marked`. `options` are `apply_chat_template`'s."""
        if reserved := self._reserved.intersection(variables or ()):
            raise InputError(f"{min(reserved)} cannot be set as a template variable: leave it out.")
        chat = _as_dicts(turns)
        if chat[0]["role"] == "system" and not self._shown["system"]:
            system = chat.pop(0)
            chat[0]["content"] = f"{system['content']}\n\n{chat[0]['content']}"
        self._check_shown(chat[-1]["role"])
        settings = {name: value for name, value in (variables or {}).items() if name in self.source}
        settings |= {"tools": [tool.to_openai() for tool in tools]} if tools else {}
        escaped, settings = self._escaped((chat, settings))
        try:
            return self._apply(escaped, self._in_parts, **settings, **options)
        except Exception as error:  # A template can raise whatever it likes.
            reason = summary(error).replace(ESCAPE, "")
            raise InputError(f"The chat template refuses these messages ({reason}): change them.") from None

    def _apply(self, chat: list[Any], in_parts: bool, **options: Any) -> str:
        if in_parts:
            chat = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
        return str(self._pretrained.apply_chat_template(chat, chat_template=self.source, tokenize=False, **options))

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(check_text("A message or template variable", value))
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list | tuple) else value

    def _shows(self, role: str, in_parts: bool) -> bool | None:
        """Whether the template renders that role's text. None if it raises, as it may for want of a variable."""
        messages = [{"role": each, "content": _MARKS[each]} for each in _PROBES[role]]
        try:
            text = self._apply(messages, in_parts, add_generation_prompt=role == "user")
        except Exception:
            return None
        return _MARKS[role] in text and f"'text': '{_MARKS[role]}'" not in text  # not the list of parts, printed

    def _check_shown(self, role: str) -> None:
        if self._shown.get(role) is False:
            raise InputError(
                f"The chat template leaves out what the {role} says, so the model would not read it: "
                "pass a chat_template that renders each message's content."
            )


def _as_dicts(turns: Sequence[Message | ToolStep]) -> list[dict[str, Any]]:
    """The turns as templates take them. Calls get ids of nine letters and digits, since Mistral's insist on that."""
    chat: list[dict[str, Any]] = []
    for turn in turns:
        if isinstance(turn, Message):
            chat.append(turn._asdict())
            continue
        calls: list[dict[str, Any]] = [
            {
                "id": f"c{len(chat) + at:08}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for at, call in enumerate(turn.calls)
        ]
        chat.append({"role": "assistant", "content": turn.text, "tool_calls": calls})
        for call, result in zip(calls, turn.results, strict=False):
            chat.append(
                {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": result}
            )
    return chat
