"""What the user asked, in one immutable form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from rewardsteer.errors import InputError

Prompt = str | Sequence[Mapping[str, str]]

ROLES = ("system", "user", "assistant")
MAX_CHARACTERS = 4_000_000


class Message(NamedTuple):
    """One turn of a chat."""

    role: str
    content: str


@dataclass(frozen=True)
class Conversation:
    """Messages that end with the user's turn, and the given start of the answer, if any."""

    messages: tuple[Message, ...]
    prefill: str = ""
    given_as_text: bool = False
    raw: bool = False  # The policy continues the text itself, without its chat template.

    @classmethod
    def parse(cls, prompt: Prompt, system: str | None = None) -> Self:
        """The checked form of a user's prompt. A last assistant turn becomes the start of the answer."""
        messages = _read_messages(prompt)
        if system is not None:
            if messages and messages[0].role == "system":
                raise InputError("The messages already have a system turn: remove it, or leave out `system`.")
            messages.insert(0, Message("system", check_text("system", system)))
        prefill = messages.pop().content if messages and messages[-1].role == "assistant" else ""
        if not messages or messages[-1].role != "user":
            raise InputError("The messages must end with a user turn, or with one assistant turn to continue after it.")
        if not messages[-1].content.strip():
            raise InputError("The prompt is empty: give the model something to answer.")
        return cls(tuple(messages), prefill, isinstance(prompt, str))

    @property
    def instruction(self) -> str:
        """The last user turn."""
        return self.messages[-1].content

    @property
    def prompt(self) -> str | list[dict[str, str]]:
        """The prompt in the form that the user gave it."""
        return self.instruction if self.given_as_text else [message._asdict() for message in self.messages]

    def with_instruction(self, instruction: str) -> Self:
        """The same conversation with another last user turn."""
        return replace(self, messages=(*self.messages[:-1], Message("user", instruction)))

    def transcript(self) -> str:
        """The messages as plain text, for models that have no chat template."""
        if all(message.role != "assistant" for message in self.messages):
            return "\n\n".join(message.content for message in self.messages)
        return "\n\n".join(f"{message.role.title()}: {message.content}" for message in self.messages)


def check_text(name: str, text: object) -> str:
    """`text`, if it is valid Unicode within the length limit. The error calls it `name`."""
    if not isinstance(text, str):
        raise InputError(f"{name} must be text, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} has {len(text):,} characters: shorten it to at most {MAX_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode at character {error.start}: save it as UTF-8.") from None
    return text


def _read_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [Message("user", check_text("The prompt", prompt))]
    if not isinstance(prompt, Sequence):
        raise InputError(f"The prompt must be text or a list of chat messages, not {type(prompt).__name__}.")
    return [_read_message(number, message) for number, message in enumerate(prompt, 1)]


def _read_message(number: int, message: object) -> Message:
    if not isinstance(message, Mapping) or "role" not in message or "content" not in message:
        raise InputError(f'Message {number} must look like {{"role": "user", "content": "..."}}.')
    if message["role"] not in ROLES:
        raise InputError(f"Message {number} has the role {message['role']!r}: use one of {', '.join(ROLES)}.")
    return Message(message["role"], check_text(f"The content of message {number}", message["content"]))
